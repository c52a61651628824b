"""The page's embedded data and its size budgets."""

import base64
import gzip
import io
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from PIL import Image

from tests.support.factories import create_locator
from tests.support.report_sweeps import (
    MISSING,
    SUITE,
    create_checkpoint,
    create_sweep,
    create_training_run,
)
from tiif_ray.errors import InputError
from tiif_ray.metrics.suite_results import ModelInfo
from tiif_ray.report.html import gallery, selection, thumbnails
from tiif_ray.report.html.builder import build_report, save_report
from tiif_ray.results import Results
from tiif_ray.suites.subset import select_subset


class PageData:
    def __init__(self, sweep, output_directory=None, **options):
        text = build_report(Results([sweep]), output_directory and str(output_directory), **options)
        self.blocks = dict(re.findall(r'<script type="[\w/]+" id="([\w-]+)">([^<]*)<', text))
        self.suite = json.loads(self.blocks["data"])["suites"][0]
        self.names = [model["name"] for model in self.suite["models"]]

    def get_item_results(self, name):
        block = self.blocks.get(f"block-0-{self.names.index(name)}")
        return block and json.loads(gzip.decompress(base64.b64decode(block)))

    def get_thumbnails(self, name):
        files = self.blocks["block-0-thumbnails"].split()
        indices = self.suite["thumbnails"][str(self.names.index(name))]
        return {int(item): base64.b64decode(files[index]) for item, index in indices.items()}


def test_thumbnails_match_their_images(tmp_path):
    sweep = create_training_run(tmp_path)
    page = PageData(sweep)
    for model in sweep.models:
        thumbnail_files = page.get_thumbnails(model.name)
        for row, image in enumerate(sweep.read_item_results(model)["image"].to_pylist()):
            full = Image.open(tmp_path / "images" / image)
            assert Image.open(io.BytesIO(thumbnail_files[row])).tobytes() == full.tobytes()


@pytest.mark.parametrize("budget", [("MAX_BYTES", 4000), ("MAX_PIXELS", 200), ("MAX_COUNT", 50)])
def test_thumbnail_budget_prioritizes_timeline(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(thumbnails, *budget)
    page = PageData(create_training_run(tmp_path))

    assert len(page.blocks["block-0-thumbnails"].replace(" ", "")) <= thumbnails.MAX_BYTES
    assert sum(len(page.get_thumbnails(name)) for name in page.names) <= 50
    assert len(page.suite["timeline"]["items"]) == 5
    for name in page.names:
        assert set(page.suite["timeline"]["items"]) <= set(page.get_thumbnails(name))


def test_thumbnails_cover_worst_item_of_each_cell(tmp_path, monkeypatch):
    monkeypatch.setattr(thumbnails, "MAX_COUNT", 8)
    sweep = create_sweep(tmp_path, [(create_checkpoint(1), 0.6)])
    page = PageData(sweep)
    sort_scores = page.get_item_results("run/step-1")["sort_score"]
    text = [n for n, item in enumerate(sweep.items.rows) if str(item).startswith("text/long")]
    embedded = page.get_thumbnails("run/step-1")
    assert [row for row in text if row in embedded] == [min(text, key=sort_scores.__getitem__)]


def test_model_budget_keeps_best_baseline_and_requested(tmp_path, monkeypatch):
    for name, limit in {
        "MAX_MODELS": 8,
        "MAX_MODELS_WITH_EXAMPLES": 6,
        "MAX_TIMELINE_FRAMES": 3,
    }.items():
        monkeypatch.setattr(selection, name, limit)
    accuracies = [(create_checkpoint(step), 1 if step == 7 else step / 40) for step in range(20)]
    sweep = create_sweep(tmp_path, accuracies, select_subset(SUITE, count=4), baseline="run/step-1")
    page = PageData(sweep)

    assert len(page.names) == 8
    assert "8 of the 20 models" in page.suite["notes"][-1]
    assert sum(bool(page.get_item_results(name)) for name in page.names) == 6
    assert [page.names[n] for n in page.suite["pair"]] == ["run/step-1", "run/step-7"]
    frames = [page.names[n] for n in page.suite["timeline"]["series"][0]]
    assert frames == ["run/step-0", "run/step-7", "run/step-19"]
    prioritized = PageData(sweep, first=["*/step-[2-9]", "*/step-10"])
    assert prioritized.get_item_results("run/step-9")
    assert PageData(sweep, first=["*/step-[2-6]", "*/step-1?"]).suite["ranking"][0]["rank"] == 1


def test_prompt_budget_samples_prompts(tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "MAX_PROMPTS", 5)
    sweep = create_training_run(tmp_path)
    page = PageData(sweep)
    answers = sweep.read_item_results(sweep.models[1])["answers"].to_pylist()
    by_item = dict(zip(map(str, sweep.items.rows), answers, strict=True))

    prompts = page.suite["prompts"]
    names = [
        f"{prompts[p]['type']}/{length}/{prompts[p]['index']}"
        for p, length, _ in page.suite["items"]
    ]
    assert len(prompts) == 5
    assert page.get_item_results("run/step-200")["yes"] == [
        a for name in names for a in by_item[name]
    ]


@pytest.mark.parametrize(
    ("images", "output_directory", "link"),
    [
        ("/runs/a b#1/images", "/runs/a b#1", "./images/"),
        ("/runs/a b#1/images", "/runs/copy", "./../a%20b%231/images/"),
        ("s3://evals/run/images", "s3://evals/run", "./images/"),
        ("s3://evals/run/images", "/home", None),
        ("/runs/a/images", None, None),
    ],
)
def test_image_links_are_relative(tmp_path, images, output_directory, link):
    sweep = replace(create_training_run(tmp_path), get_image_locations=create_locator(images))
    image = sweep.read_item_results(sweep.models[0])["image"][0].as_py()
    assert PageData(sweep, output_directory).get_item_results("run/step-100")["links"][0] == (
        link and link + image
    )


def test_report_builds_without_stored_images(tmp_path):
    sweep = create_training_run(tmp_path)
    shutil.rmtree(tmp_path / "images")
    page = PageData(sweep)
    assert page.suite["thumbnails"] == {}
    assert len(page.suite["ranking"]) == 3


def test_prompt_budget_keeps_items_that_caveats_list(tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "MAX_PROMPTS", 1)
    sweep = create_training_run(
        tmp_path, override=lambda _, item: MISSING if str(item) == "text/long/2" else {}
    )
    prompts = PageData(sweep).suite["prompts"]
    assert len(prompts) == 2 and ("text", 2) in {(p["type"], p["index"]) for p in prompts}


def test_report_redacts_secrets(tmp_path):
    secret = "plugin-secret-0123"
    settings = {"settings": {"api_key": secret}}
    model = ModelInfo(name="m", details=settings, failure=f"HTTP 401 for {secret}")
    sweep = create_sweep(
        tmp_path,
        [(model, 0.5)],
        override=lambda *_: MISSING | {"failure": f"invalid key {secret}"},
        provenance={"job": {"models": [settings]}, "judge": {"options": {"api_key": secret}}},
    )
    page = PageData(sweep)
    content = page.blocks["data"] + json.dumps(page.get_item_results("m"))
    assert secret not in content and "invalid key <redacted>" in content


def test_save_report_rejects_unknown_model_and_unwritable_path(tmp_path):
    results = Results([create_training_run(tmp_path)])
    with pytest.raises(InputError, match="'run/step-100'"):
        save_report(results, str(tmp_path / "r.html"), first=["run/step100"])
    with pytest.raises(InputError, match="images"):
        save_report(results, str(tmp_path / "images"))


def test_builder_imports_no_heavy_dependency():
    code = "import sys, tiif_ray.report.html.builder, tiif_ray.report.trackers; "
    code += "print({'torch', 'ray', 'openpyxl'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
