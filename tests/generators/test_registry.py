"""The registry of generator backends, and the union of their config classes."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.generation import create_spec, parse_model_entry
from tiif_ray.config.models import ModelEntry, get_entry_classes
from tiif_ray.config.yaml_reader import validate_config
from tiif_ray.errors import InputError
from tiif_ray.generators.registry import validate_generator

PLUGIN = "tests.support.generator_plugins:SolidGenerator"
NEW_BACKEND = """
from typing import Literal
from PIL import Image
from tiif_ray.config.models import LocalEntry
from tiif_ray.generators.base import BackendDefinition, GeneratorSpec

class SolidEntry(LocalEntry):
    backend_type = "solid"
    backend: Literal["solid"]
    color: str = "red"

class SolidBackend:
    def __init__(self, allocation): ...
    def prefetch_weights(self, spec): ...
    def load(self, spec, prefetched): self.color = spec.model.entry.color
    def generate(self, batch): return [Image.new("RGB", (64, 64), self.color) for _ in batch.seeds]
    def get_details(self): return {}
    def close(self): ...

SOLID = BackendDefinition(
    entry_class=SolidEntry,
    create_spec=lambda model: GeneratorSpec(model, {"color": model.entry.color}),
    create_backend=SolidBackend,
)
"""
JOB_SCRIPT = """
import json, pathlib, tiif_ray
from tiif_ray.generators import registry

registry.BACKENDS["solid"] = "solid_backend:SOLID"

row = {"type": "numeracy", "short": "a blue ball", "questions": ["Is it a blue ball?"]}
pathlib.Path("suite.jsonl").write_text(json.dumps(row))
results = tiif_ray.evaluate({
    "suite": "suite.jsonl",
    "out": "out",
    "models": [{"name": name, "backend": "solid", "color": name} for name in ("red", "blue")],
    "judge": {"backend": "examples.inspectors:ColourJudge"},
    "resources": {"executor": "inline"},
})
print([results.scores["models"][name]["overall"]["short"] for name in ("red", "blue")])
"""


@pytest.mark.slow
def test_new_backend_needs_one_module_and_one_registry_line(tmp_path, monkeypatch):
    (tmp_path / "solid_backend.py").write_text(NEW_BACKEND)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    process = subprocess.run(
        [sys.executable, "-c", JOB_SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.stdout.splitlines()[-1:] == ["[0.0, 1.0]"], process.stderr


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ({"preset": "sana"}, "diffusers"),
        ({"preset": "janus-pro-1b"}, "janus"),
        ({"command": "python run.py"}, "command"),
        ({"backend": PLUGIN, "options": {"a": 1}}, "plug-in"),
        ({"backend": "openai", "model": "image-1"}, "openai"),
        ({"backend": "bfl", "model": "flux-pro-1.1"}, "bfl"),
        ({"images": "samples"}, "images"),
        # Another backend's keys are accepted at their defaults, as a shared YAML anchor sets them.
        ({"preset": "janus-pro-1b", "gpus": 1, "code": [], "images": None}, "janus"),
    ],
)
def test_entry_selects_its_class_and_survives_serialization(keys, kind):
    entry = parse_model_entry({"name": "m", **keys})
    assert type(entry) is get_entry_classes()[kind]
    assert parse_model_entry(entry.model_dump(mode="json", exclude_unset=True)) == entry
    assert pickle.loads(pickle.dumps(entry)) == entry


@pytest.mark.parametrize(
    ("keys", "named_key"),
    [
        ({"preset": "janus-pro-1b", "gpus": 2}, "gpus"),
        ({"preset": "sana", "identity": "v1"}, "identity"),
        ({"backend": "openai", "model": "m", "checkpoints": "step-*"}, "checkpoints"),
        ({"backend": "janus", "preset": "sana"}, "backend"),
        ({"backend": "command"}, "command"),
        ({"backend": "comand"}, "'command'"),
        ({"backend": PLUGIN, "model": "a/b", "checkpoints": "step-*"}, "checkpoints"),
        ({"preset": "sana", "gpus": 2, "offload": "model"}, "offload"),
    ],
)
def test_invalid_entry_error_names_the_key(tmp_path, keys, named_key):
    with pytest.raises(InputError, match=named_key):
        validate_config(ModelEntry, {"name": "m", **keys}, "job.yaml", tmp_path)


@pytest.mark.parametrize(
    ("keys", "named_value"),
    [
        ({"backend": f"{PLUGIN}Typo"}, "SolidGeneratorTypo"),
        ({"backend": PLUGIN, "options": {"colour": 1}}, "colour"),
        ({"backend": "examples.inspectors:ColourJudge"}, "generate"),
        ({"command": ["no-such-program", __file__]}, "no-such-program"),
        ({"backend": "bfl", "model": "m", "api_key_env": "UNSET_KEY"}, "UNSET_KEY"),
    ],
)
def test_validate_generator_rejects_what_would_fail_to_load(keys, named_value):
    with pytest.raises(InputError, match=named_value):
        validate_generator(create_spec(**keys))
