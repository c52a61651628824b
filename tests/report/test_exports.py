import codecs
import csv
import errno
import json
import shutil
from dataclasses import replace

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.factories import (
    ImageStore,
    answer_correctly,
    create_locator,
    create_prompt,
    create_random_model,
    create_suite,
    create_suite_results,
    extract_published_verdicts,
)
from tiif_ray import InputError, Results, load_results
from tiif_ray.metrics.suite_results import SanityCheckResults
from tiif_ray.report.exports import export_results
from tiif_ray.report.output_paths import create_directory_names
from tiif_ray.suites.suite import Question, Suite

SMALL = Suite(
    "made",
    (
        *create_suite({"numeracy": 2}).prompts,
        create_prompt("=logos", 7, [Question("=1+1"), Question("A dog?", expected=False)]),
        create_prompt("text", 0, targets=("big sale",)),
    ),
)


def create_results(**overrides):
    image_store = ImageStore()

    def outcome(item):
        if (item.prompt.type, item.length) == ("=logos", "long"):
            return {"refusal": "moderation"}
        answers = create_random_model(0.6)(item)["answers"]
        return {
            "image": image_store.add((item.sample, item.prompt.index, 9), image_format="JPEG"),
            "answers": answers,
            "p_yes": [0.7 if answer else 0.1 for answer in answers],
            "truncated": ["clip"] * (item.length == "long"),
            "lines": ["big sole"] if item.prompt.targets else None,
            "rating:clip": 0.1 * item.sample,
            "input_tokens": 5,
        }

    def incomplete_outcome(item):
        return outcome(item) if item.prompt.index else {"failure": "timed out"}

    models = {
        "sana/step-1": outcome,
        "sana_step-1": outcome,
        "=cmd()": outcome,
        "../up": incomplete_outcome,
    }
    suite_results = create_suite_results(
        SMALL,
        models,
        samples=2,
        infos={"sana/step-1": {"step": 1, "axes": {"cfg": 3.5}, "rewritten": True}},
        read_image=image_store,
        ocr="an engine",
        scorers={"clip": "CLIPScore"},
        sanity_checks=SanityCheckResults(blank_image_yes_rate=0.1),
        baseline="=cmd()",
    )
    return Results([replace(suite_results, **overrides)])


def test_official_export_scores_equal_run(tmp_path):
    results = create_results()
    assert not export_results(
        results, "official", str(tmp_path / "out")
    )  # One model is unfinished.
    assert load_results(tmp_path / "out").scores == results.scores
    assert load_results(tmp_path / "out/eval_results").scores == results.scores
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    (model_name,) = load_results(tmp_path / "out/eval_results/sana_step-1").scores["models"]
    assert model_name == "sana/step-1"


def test_official_export_round_trips_several_suites(tmp_path):
    models = {"a": create_random_model(0.3), "b": create_random_model(0.9)}
    results = Results(
        [create_suite_results(Suite(name, SMALL.prompts), models) for name in ("z:1", "a")]
    )
    assert export_results(results, "official", str(tmp_path))
    assert load_results(tmp_path).scores == results.scores
    assert load_results(tmp_path, suite="a").scores == results.documents[1]


def test_official_export_matches_official_summary_format(tmp_path):
    results = create_results()
    export_results(results, "official", str(tmp_path))
    root = tmp_path / "eval_results"
    sheets = pd.read_excel(root / "result_summary.xlsx", None, header=[0, 1], index_col=0)
    assert list(sheets) == ["Accuracy", "Total_Questions", "Correct_Answers"]
    assert sheets["Accuracy"].columns.names == ["Attribute", "Type"]
    assert set(sheets["Accuracy"].index) == {path.name for path in root.iterdir() if path.is_dir()}
    for prompt_type, scores in results.scores["models"]["sana/step-1"]["types"].items():
        for length, score in scores.items():
            files = [
                json.loads(p.read_text())
                for p in root.glob(f"sana_step-1/{prompt_type}/{length}/*")
            ]
            matches = [
                a == b for f in files for a, b in zip(f["gt_answers"], f["model_pred"], strict=True)
            ]
            cells = [sheet.loc["sana_step-1", (prompt_type, length)] for sheet in sheets.values()]
            assert sum(matches) / len(matches) == pytest.approx(score)
            assert cells == [round(score, 4), len(matches), sum(matches)]
    workbook = openpyxl.load_workbook(root / "result_summary.xlsx")
    assert all(cell.data_type != "f" for sheet in workbook for row in sheet for cell in row)
    images = tmp_path / "output/numeracy/sana_step-1/long_description"
    assert sorted(path.name for path in images.iterdir()) == [
        "0.jpg",
        "0_1.jpg",
        "1.jpg",
        "1_1.jpg",
    ]
    ocr_scores = load_results(tmp_path / "ocr_results/ocr_results_sana_step-1.json").scores[
        "models"
    ]
    assert ocr_scores["sana_step-1"]["ocr"] == results.scores["models"]["sana/step-1"]["ocr"]


@pytest.mark.slow
def test_official_export_reproduces_published_accuracy(cli, shared_data, tmp_path):
    source = extract_published_verdicts(shared_data) / "sd3"
    assert cli("export", source, "--to", "official", tmp_path).code == 0
    assert load_results(tmp_path).scores == load_results(source).scores
    sheet = pd.read_excel(tmp_path / "eval_results/result_summary.xlsx", header=[0, 1], index_col=0)
    expected = json.loads((shared_data / "tiif-bench/expected/scores-qwenvl.json").read_text())
    mean = sheet["Mean_Accuracy"].loc["sd3"].item()
    assert mean == pytest.approx(expected["models"]["sd3"]["mean_accuracy"], abs=1e-4)


def test_official_reader_detects_modified_export(tmp_path, caplog):
    export_results(
        Results([create_suite_results(SMALL, {"a": answer_correctly, "b": answer_correctly})]),
        "official",
        str(tmp_path),
    )
    root = tmp_path / "eval_results"
    (root / "b").rename(root / "foreign")
    path = root / "a/text/long/0.json"
    content = json.loads(path.read_text())
    del content["tiif_ray"]  # As if the official judge had written it.
    path.write_text(json.dumps(content))
    models = load_results(tmp_path).scores["models"]
    assert {name: model["images"] for name, model in models.items()} == {"a": 7, "b": 0}


def test_official_export_rejects_non_empty_directory(tmp_path):
    export_results(create_results(), "official", str(tmp_path))
    shutil.rmtree(tmp_path / "output")
    with pytest.raises(InputError, match="eval_results is not empty"):
        export_results(create_results(), "official", str(tmp_path))


def test_official_export_reports_missing_image(tmp_path):
    suite_results = create_suite_results(
        SMALL, {"m": lambda i: answer_correctly(i) | {"image": "ab.png"}}, read_image=ImageStore()
    )
    assert not export_results(Results([suite_results]), "official", str(tmp_path))
    assert load_results(tmp_path).complete


@given(st.lists(st.text("aA/.=\0 é", max_size=4) | st.text(min_size=60), unique=True))
def test_create_directory_names_returns_unique_safe_names(names):
    directories = create_directory_names(names)
    assert len({directory.lower() for directory in directories}) == len(names)
    for directory in directories:
        assert directory[0] not in ".=" and "/" not in directory and len(directory.encode()) < 256


def test_csv_export_has_verdict_rows_without_formulas(tmp_path):
    results = create_results()
    export_results(results, "csv", str(tmp_path))
    verdicts, scores = (
        list(csv.DictReader((tmp_path / name).read_text("utf-8-sig").splitlines()))
        for name in ("verdicts.csv", "scores.csv")
    )
    assert not any(cell.startswith("=") for row in verdicts + scores for cell in row.values())
    model_rows = [row for row in verdicts if row["model"] == "'=cmd()"]
    assert len(model_rows) == 4 * 2 * 2 * 2
    refused = [
        (r["question"], r["answer"], r["correct"]) for r in model_rows if r["refused"] == "true"
    ]
    assert refused == [("'=1+1", "", "false"), ("A dog?", "", "false")] * 2
    row = next(r for r in scores if r["model"] == "'=cmd()" and r["level"] == "overall")
    model = results.scores["models"]["=cmd()"]
    assert float(row["score"]) == model["overall"]["short"]
    assert [float(row["low"]), float(row["high"])] == model["intervals"]["overall"]["short"]


def test_csv_export_identifies_each_image(tmp_path):
    first = create_results(get_image_locations=create_locator("/run")).suites[0]
    second = create_suite_results(
        Suite("other", SMALL.prompts), {"m": answer_correctly}
    )  # It has no scorer column.
    export_results(Results([second, first]), "csv", str(tmp_path))
    assert all(path.read_bytes().startswith(codecs.BOM_UTF8) for path in tmp_path.iterdir())
    images, verdicts = (pd.read_csv(tmp_path / name) for name in ("images.csv", "verdicts.csv"))
    assert len(images) == len(second.items) + 4 * len(first.items)
    item, image_id = (
        first.items.rows[3],
        first.read_item_results(first.models[0])["image"][3].as_py(),
    )
    query = "model == 'sana/step-1' and type == 'numeracy' and length == 'long' and sample == 1"
    for table in (images, verdicts):
        row = table.query(query).iloc[0]
        assert (row.prompt, row.seed) == (item.text, first.items.seeds[3])
        assert (row.image, row.location) == (image_id, f"/run/{image_id}")
    assert images.query(query).iloc[0][["truncated", "rating:clip"]].tolist() == ["clip", 0.1]


@pytest.mark.parametrize("layout", ["official", "csv"])
def test_export_redacts_secrets(tmp_path, layout):
    def fail_first_prompt(item):
        return (
            answer_correctly(item)
            if item.prompt.index
            else {"failure": "401 at http://u:s3cr3t@host/"}
        )

    details = {"settings": {"api_key": "s3cr3t"}, "options": {"url": "http://u:s3cr3t@host/"}}
    suite_results = create_suite_results(
        SMALL, {"m": fail_first_prompt}, infos={"m": {"details": details}}
    )
    export_results(Results([suite_results]), layout, str(tmp_path))
    content = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"s3cr3t" not in content and b"<redacted>@host" in content


def test_export_propagates_full_disk_error(tmp_path):
    (tmp_path / "scores.csv").symlink_to("/dev/full")
    with pytest.raises(OSError) as raised:
        export_results(create_results(), "csv", str(tmp_path))
    assert raised.value.errno == errno.ENOSPC


COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)]


def create_imported_results(metas, samples=4, size=(8, 8)):
    """The first prompt is refused whole, and the last one's second sample."""
    image_store = ImageStore()

    def outcome(item):
        if item.prompt.index == 0 or (item.prompt.index, item.sample) == (len(metas) - 1, 1):
            return {"refusal": "moderation"}
        return {
            "image": image_store.add(COLOURS[item.sample], size, "WEBP" if item.sample else "PNG")
        }

    prompts = tuple(create_prompt("t", n, 1, ["short"], meta=meta) for n, meta in enumerate(metas))
    suite_results = create_suite_results(
        Suite("made", prompts), {"a/b": outcome}, samples=samples, read_image=image_store
    )
    return Results([suite_results])


def test_geneval_export_writes_png_directories(tmp_path):
    metas = [{"line": n, "metadata": {"tag": "colors", "prompt": f"é {n}"}} for n in (0, 12)]
    assert export_results(create_imported_results(metas), "geneval", str(tmp_path))
    prompt_directory = tmp_path / "a_b/00012"
    assert json.loads((prompt_directory / "metadata.jsonl").read_text()) == metas[1]["metadata"]
    images = [Image.open(prompt_directory / f"samples/000{n}.png") for n in range(4)]
    assert {image.format for image in images} == {"PNG"}
    assert [image.getpixel((0, 0)) for image in images[:2]] == [COLOURS[0], (0, 0, 0)]


def test_dpg_export_writes_grid_per_prompt(tmp_path):
    assert export_results(
        create_imported_results([{"item_id": f"p{n}"} for n in range(3)]), "dpg", str(tmp_path)
    )
    refused, grid = (Image.open(tmp_path / f"a_b/p{n}.png") for n in (0, 1))
    assert refused.size == grid.size == (16, 16)
    corners = [grid.getpixel(corner) for corner in ((0, 0), (15, 0), (0, 15), (15, 15))]
    assert corners == [pytest.approx(colour, abs=5) for colour in COLOURS]


@pytest.mark.parametrize(
    ("meta", "overrides", "cause"),
    [
        ({}, {}, "suite import dpg"),
        ({"item_id": "../up"}, {}, "meta.item_id"),
        ({"item_id": "a"}, {}, "unique `item_id`"),
        ({"item_id": "b"}, {"samples": 2}, "1 or 4"),
        ({"item_id": "b"}, {"size": (8, 4)}, "squares"),
    ],
)
def test_dpg_export_rejects_unsupported_input(tmp_path, meta, overrides, cause):
    with pytest.raises(InputError, match=cause):
        export_results(
            create_imported_results([{"item_id": "a"}, meta], **overrides), "dpg", str(tmp_path)
        )
