"""Artifact digests and file operations, on a disk and in S3."""

import json

import pytest

from tests.support.generation import parse_model_entry
from tests.support.s3 import start_s3_server
from tiif_ray.config.checkpoint_discovery import find_checkpoints
from tiif_ray.utils import filesystem
from tiif_ray.utils.artifacts import Artifact

TRAINING_STATE = """bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt dl_state_dict.bin optimizer.bin
optimizer_0/__0_0.distcp scheduler.bin scheduler.pt scaler.pt sampler_1.bin random_states_0.pkl
rng_state_3.pth trainer_state.json training_args.bin zero_to_fp32.py latest""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def bucket():
    with start_s3_server() as uri:
        yield uri


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.slow)])
def root(request, tmp_path):
    if request.param == "local":
        return str(tmp_path)
    return f"{request.getfixturevalue('bucket')}/{tmp_path.name}"


def write_files(root, files):
    for name, text in files.items():
        filesystem.write_file(f"{root}/{name}", text.encode())


def test_filesystem_writes_lists_reads_and_deletes(root):
    write_files(root, {"a/b/deep.txt": "deep", "a/file.txt": "old"})
    write_files(root, {"a/file.txt": "content"})
    assert filesystem.list_directory(f"{root}/a") == {"b": True, "file.txt": False}
    sizes = {file.name: file.size for file in filesystem.list_files(f"{root}/a")}
    assert sizes == {"b/deep.txt": 4, "file.txt": 7}
    assert filesystem.read_file(f"{root}/a/file.txt", 4) == b"cont"
    for _ in range(2):
        filesystem.delete_file(f"{root}/a/file.txt")
    assert not filesystem.exists(f"{root}/a/file.txt")
    assert filesystem.list_directory(f"{root}/absent") == {}
    for operation in (filesystem.read_file, filesystem.list_files):
        with pytest.raises(FileNotFoundError):
            operation(f"{root}/absent")


def test_write_file_keeps_old_content_if_fsync_fails(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    write_files(tmp_path, {"file": "old"})
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_files(tmp_path, {"file": "new"})
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_index_digest_covers_its_shards(root):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})
    digests = []
    for step, shard in enumerate(("same", "same", "other")):
        files = {"m.safetensors.index.json": index, "1.safetensors": "1", "2.safetensors": shard}
        write_files(f"{root}/step-{step}", files | {"ema.safetensors": str(step)})
        artifact = Artifact(f"{root}/step-{step}/m.safetensors.index.json")
        digests.append(artifact.compute_content_digest())
    assert digests[0] == digests[1] != digests[2]


def test_artifact_ignores_training_state_only(root):
    inputs = ["latest-ema/model.pt", "model.pt", "optimizer.py", "scheduler/scheduler_config.json"]
    write_files(root, dict.fromkeys([*inputs, *TRAINING_STATE], "x"))
    assert list(Artifact(root).get_file_sizes()) == inputs


def test_find_checkpoints_skips_training_state(root):
    write_files(root, dict.fromkeys(["step-1.pt", *TRAINING_STATE], "x"))
    entry = parse_model_entry({"name": "m", "checkpoints": f"{root}/*"})
    assert [checkpoint.label for checkpoint in find_checkpoints(entry)] == ["step-1"]
