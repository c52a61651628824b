"""Weights in S3 and on the hub, each served on loopback."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp

from tests.support import tiny_models
from tests.support.generation import (
    are_pixels_close,
    create_specs,
    generate_pixels,
    generate_reference_pixels,
)
from tests.support.hub_server import HubServer
from tests.support.s3 import start_s3_server
from tiif_ray.checkpoints.download_cache import acquire_leases
from tiif_ray.utils.filesystem import write_file

SETTINGS = {"num_inference_steps": 2}


@pytest.fixture
def upload():
    """Copy a directory's files to s3://runs."""

    def upload(directory):
        for path in filter(Path.is_file, directory.rglob("*")):
            write_file(f"{bucket}/{path.relative_to(directory)}", path.read_bytes())

    with start_s3_server() as bucket:
        yield upload


def save_checkpoints(directory, steps):
    images = []
    for step in steps:
        pipe = tiny_models.build_pipeline(tiny_models.create_sd)
        tiny_models.perturb_weights(pipe.unet, step).save_pretrained(
            directory / f"checkpoint-{step}" / "unet"
        )
        images.append(generate_reference_pixels(pipe, **SETTINGS))
    return images


def test_s3_sweep_keeps_only_checkpoints_in_use(upload, runner, base, cache, tmp_path):
    def count_downloads():
        runner._prefetch_thread.submit(int).result()
        return len(list(cache.glob("weights/*/checkpoint-*")))

    expected = save_checkpoints(tmp_path, (5, 10, 15, 20))
    upload(tmp_path)
    specs = create_specs(model=base, checkpoints="s3://runs/checkpoint-*", settings=SETTINGS)
    assert [spec.model.step for spec in specs] == [5, 10, 15, 20]
    for spec, next_spec, images in zip(specs, specs[1:] + specs[:1], expected, strict=True):
        assert are_pixels_close(generate_pixels(runner, spec), images)
        runner.prefetch(next_spec)
        assert count_downloads() == 2

    with acquire_leases(specs[-1].artifacts.values()):  # Another worker on the node.
        runner.close()
        assert len(list(cache.glob("weights/*/checkpoint-*"))) == 1
    assert not list(cache.glob("weights/*/*"))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_loads_from_s3(upload, runner, base, tmp_path):
    pipe = tiny_models.build_pipeline(tiny_models.create_sd)
    state = {"model": tiny_models.perturb_weights(pipe.unet, 1).state_dict()}
    dcp.save(state, checkpoint_id=tmp_path / "step-1", no_dist=True)
    upload(tmp_path)
    (spec,) = create_specs(model=base, checkpoints="s3://runs/step-1", settings=SETTINGS)
    assert are_pixels_close(
        generate_pixels(runner, spec), generate_reference_pixels(pipe, **SETTINGS)
    )


HUB_SCRIPT = """
import sys, numpy as np
from tests.support.generation import generate_pixels, create_specs
from tiif_ray.backends import ResourceAllocation
from tiif_ray.generators.registry import get_resource_request
from tiif_ray.generators.runner import GeneratorRunner

pattern = "hf://lab/run/checkpoint-*/unet"
specs = create_specs(model="lab/base", checkpoints=pattern, settings={"steps": 2})
assert get_resource_request(specs[0]).memory_gb > 0 and "torch" not in sys.modules
runner = GeneratorRunner(ResourceAllocation())
np.save(sys.argv[1], [generate_pixels(runner, spec) for spec in specs])
create_specs(model="gated/model")
"""


@pytest.mark.slow
def test_hub_pipeline_generates_online_and_then_from_an_old_cache(tmp_path):
    tiny_models.build_pipeline(tiny_models.create_sd).save_pretrained(tmp_path / "hub/lab/base")
    (tmp_path / "hub/lab/base/single-file.safetensors").write_bytes(b"not needed")
    shutil.copytree(tmp_path / "hub/lab/base", tmp_path / "hub/gated/model")
    expected = np.stack(save_checkpoints(tmp_path / "hub/lab/run", (5, 10)))

    def generate_from_hub(output_path):
        stderr = hub.run_client(HUB_SCRIPT, output_path).stderr
        assert output_path.exists(), stderr
        assert are_pixels_close(np.load(output_path), expected)
        return stderr

    with HubServer(tmp_path / "hub", tmp_path / "cache") as hub:
        assert "https://huggingface.co/gated/model" in generate_from_hub(tmp_path / "online.npy")
        assert "single-file.safetensors" not in hub.served_names
        for directory in hub.cache_directory.glob("hub/*/trees"):
            shutil.rmtree(directory)
        hub.error_status = 503
        assert "Retrying" not in generate_from_hub(tmp_path / "outage.npy")
