"""Hub artifacts, online and from the cache."""

import json
import shutil

import pytest

from tests.support.hub_server import HubServer

FILES = {
    "step-1/model.safetensors.index.json": '{"weight_map": {"w": "shard.safetensors"}}',
    "step-1/shard.safetensors": "one",
    "step-1/optimizer.pt": "training state",
    "step-2/model.safetensors": "two",
    "unused.bin": "never downloaded",
}
SCRIPT = """
import contextlib, json, pathlib, pydantic
from tiif_ray.config.checkpoint_discovery import find_checkpoints
from tiif_ray.config.models import ModelEntry
from tiif_ray.utils.artifacts import resolve_artifact

index = resolve_artifact("lab/run/step-1/model.safetensors.index.json")
results = [pathlib.Path(index.get_local_path()).with_name("shard.safetensors").read_text()]
keys = {"name": "m", "checkpoints": "hf://lab/run/step-*"}
entry = pydantic.TypeAdapter(ModelEntry).validate_python(keys, context={})
for checkpoint in find_checkpoints(entry):
    artifact = resolve_artifact(checkpoint.location)
    names = sorted(path.name for path in pathlib.Path(artifact.get_local_path()).iterdir())
    assert names == list(artifact.get_file_sizes())
    with contextlib.suppress(FileNotFoundError):
        results.append(artifact.read_bytes("absent.json"))
    results.append([checkpoint.location, artifact.commit, artifact.get_file_sizes()])
print(json.dumps(results))
"""
EXPECTED = [
    "one",
    ["hf://lab/run/step-1", "c" * 40, {"model.safetensors.index.json": 42, "shard.safetensors": 3}],
    ["hf://lab/run/step-2", "c" * 40, {"model.safetensors": 3}],
]


@pytest.fixture
def hub(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "hub/lab/run" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "hub/lab/run" / name).write_text(text)
    with HubServer(tmp_path / "hub", tmp_path / "cache") as server:
        yield server


def read_artifacts(hub, offline=False):
    process = hub.run_client(SCRIPT, offline=offline)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_cached_artifacts_load_when_hub_is_unavailable(hub):
    assert read_artifacts(hub) == EXPECTED
    assert not hub.served_names & {"optimizer.pt", "unused.bin"}
    hub.error_status = 429
    assert read_artifacts(hub) == EXPECTED
    [tree_directory] = hub.cache_directory.glob("hub/*/trees")
    shutil.rmtree(tree_directory)  # Older clients wrote only refs/ and snapshots/.
    hub.error_status = 503
    assert read_artifacts(hub) == EXPECTED
    assert read_artifacts(hub, offline=True) == EXPECTED


def test_uncached_artifact_error_names_repository_and_status(hub):
    hub.error_status = 503
    message = hub.run_client(SCRIPT).stderr.splitlines()[-1]
    assert message.startswith("tiif_ray.errors.InputError: lab/run") and "503" in message
