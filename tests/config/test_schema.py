import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from tiif_ray.config.loader import load_job
from tiif_ray.config.yaml_reader import parse_yaml, read_yaml

ROOT = Path(__file__).parents[2]
SCHEMA_PATH = ROOT / "jobs/job.schema.json"
MODEL = {"name": "m", "preset": "sana"}


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(SCHEMA_PATH.read_text())
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.mark.parametrize(
    ("output_format", "path"),
    [("json", "jobs/job.schema.json"), ("markdown", "docs/job-reference.md")],
)
def test_shipped_file_matches_config_classes(cli, output_format, path):
    is_current = cli("schema", "--format", output_format).out == (ROOT / path).read_text()
    assert is_current, f"Run: tiif-ray schema --format {output_format} > {path}"


def test_reference_describes_every_key(validator):
    classes = {"Job": validator.schema, **validator.schema["$defs"]}
    fields = {
        (name, key): field
        for name, c in classes.items()
        for key, field in c.get("properties", {}).items()
    }
    assert [name for name, field in fields.items() if not field.get("description")] == []
    reference = (ROOT / "docs/job-reference.md").read_text()
    assert set(re.findall(r"^\| `(\w+)` \|", reference, re.MULTILINE)) == {key for _, key in fields}


@pytest.mark.parametrize("path", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda path: path.name)
def test_schema_accepts_shipped_job(validator, path):
    load_job(path)
    validator.validate(read_yaml(path))


@pytest.mark.parametrize(
    "text",
    [
        "suite: [starter, {suite: a.csv, subset: 5}]",
        "suite: {suite: a.csv}",
        "subset: {types: text, lengths: [short]}",
        "keep_images: no",
        "judge: org/model",
        "judge: {preset: tiif-leaderboard}",
        "judge: {backend: 'own:Judge', code: [a.py]}",
        "{judge: null, ocr: null, scorers: [clipscore, {backend: 'own:Scorer'}]}",
        "confirm: {top: 2, suite: starter}",
        "track: {wandb: project}",
        "models: [{name: 7, images: output}]",
        "models: [{name: m, command: python run.py, code: src, checkpoints: step-*}]",
        "models: [{name: m, preset: janus-pro-7b, checkpoints: a, missing_keys: a.*}]",
    ],
)
def test_schema_accepts_what_the_loader_accepts(validator, text):
    data = {"suite": "starter", "models": [MODEL], **parse_yaml(text, "job")}
    load_job(data)
    validator.validate(data)


@pytest.mark.parametrize(
    "changes",
    [{"sampels": 2}, {"samples": 0}, {"models": [MODEL | {"grd": {}}]}, {"judge": {"modl": "x"}}],
)
def test_schema_rejects_invalid_job(validator, changes):
    assert not validator.is_valid({"suite": "starter", "models": [MODEL], **changes})
