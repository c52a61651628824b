import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiif_ray.config.loader import dump_job, load_job
from tiif_ray.errors import InputError

JOB_TEXT = """\
suite: suite.jsonl
subset: 5
scorers: [clipscore]
models:
  - &base {name: sana-1, preset: sana, settings: &settings {steps: 20, a.b: 1}}
  - {name: sana-1.5, preset: sana, settings: *settings, checkpoints: ckpt/step-*}
  - {<<: *base, name: merged}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a job file in `project/`, with `cwd/` as the current directory."""
    for name in ("project", "cwd"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "cwd")

    def load_with_overrides(*changes, text=JOB_TEXT, encoding="utf-8"):
        (tmp_path / "project/job.yaml").write_bytes(text.encode(encoding))
        return load_job(tmp_path / "project/job.yaml", overrides=changes)[0]

    return load_with_overrides


@pytest.mark.parametrize(
    ("selector", "index"),
    [(".sana-1", 0), (".sana-1.5", 1), ("[sana-1.5]", 1), (".1", 1), ("[2]", 2), (".merged", 2)],
)
def test_override_changes_only_the_selected_entry(load, selector, index):
    job = load(f"models{selector}.settings.steps=2")
    assert [entry.settings["steps"] for entry in job.models] == [
        2 if i == index else 20 for i in range(3)
    ]


def test_override_finds_existing_key_with_dot(load):
    assert load("models.0.settings.a.b=2").models[0].settings == {"steps": 20, "a.b": 2}


@pytest.mark.parametrize(
    ("text", "expected"), [("16:9", "16:9"), ("#fff", "#fff"), ("[1, 2]", [1, 2]), ("a=b", "a=b")]
)
def test_override_parses_value(load, text, expected):
    assert load(f"models.0.settings.x={text}").models[0].settings["x"] == expected


def test_override_extends_shorthands(load):
    job = load(
        "subset.lengths=short",
        "suite.samples=3",
        "scorers.clipscore.model=org/clip",
        "judge=tiif-leaderboard",
        "judge.gpus=8",
    )
    assert (job.subset.count, job.subset.lengths, job.suite[0].samples) == (5, ("short",), 3)
    assert (job.scorers[0].model, job.judge.protocol, job.judge.gpus) == ("org/clip", "official", 8)


@pytest.mark.parametrize(
    ("change", "get_value"),
    [
        ("ocr.weights=w", lambda job: job.ocr.weights),
        ("ocr={weights: w}", lambda job: job.ocr.weights),
        ("suite=w", lambda job: job.suite[0].suite),
        ("suite.suite=w", lambda job: job.suite[0].suite),
        ("suite.0.suite=w", lambda job: job.suite[0].suite),
        ("out=w", lambda job: job.out),
        ("track.wandb.dir=w", lambda job: job.track.wandb.dir),
        ("judge.model=./w", lambda job: job.judge.model),
        ("models.0.checkpoints=w", lambda job: job.models[0].checkpoints[0]),
    ],
)
def test_override_path_is_relative_to_current_directory(load, tmp_path, change, get_value):
    job = load(change)
    assert get_value(job) == str(tmp_path / "cwd/w")
    assert job.models[1].checkpoints == (str(tmp_path / "project/ckpt/step-*"),)


def test_override_leaves_text_that_is_no_path_unchanged(load):
    job = load("models.0.settings.out=w", "judge.model=org/name")
    assert (job.models[0].settings["out"], job.judge.model) == ("w", "org/name")


@pytest.mark.parametrize("change", ["samples", "=2", "models.sana.last=1", "models.0.name.x=1"])
def test_override_rejects_invalid_key(load, change):
    with pytest.raises(InputError, match="--set"):
        load(change)


def test_load_job_does_not_modify_its_mapping():
    data = {"suite": "starter", "models": [{"name": "m", "preset": "sana"}]}
    load_job(data, overrides=["models.m.preset=sdxl"])
    assert data == {"suite": "starter", "models": [{"name": "m", "preset": "sana"}]}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_job_accepts_windows_encodings(load, encoding):
    assert load(text=JOB_TEXT.replace("\n", "\r\n"), encoding=encoding) == load()


def test_load_job_prefers_plugin_beside_job_file(load, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "cwd")])
    (tmp_path / "project/own_judge.py").touch()
    job = load("judge=own_judge:Judge")
    assert job.plugin_paths == (str(tmp_path / "project"),)
    assert sys.path.index(str(tmp_path / "project")) < sys.path.index(str(tmp_path / "cwd"))


WORDS = st.text("ab .:/", min_size=1)


@given(st.dictionaries(WORDS, st.integers(-9, 9) | WORDS | st.booleans()), st.integers(-9, 1 << 40))
def test_dump_job_round_trips(settings, seed):
    entry = {"name": "p", "backend": "own_generator:Generator", "settings": settings}
    job, _ = load_job({"suite": ["starter"], "seed": seed, "subset": 5, "models": [entry]})
    assert load_job(json.loads(json.dumps(dump_job(job))))[0] == job
