import pytest

from tiif_ray.backends import ResourceAllocation
from tiif_ray.generators.runner import GeneratorRunner


@pytest.fixture
def runner():
    runner = GeneratorRunner(ResourceAllocation())
    yield runner
    runner.close()


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The directory of a tiny Stable Diffusion pipeline."""
    from tests.support import tiny_models

    directory = tmp_path_factory.mktemp("base")
    tiny_models.build_pipeline(tiny_models.create_sd).save_pretrained(directory)
    return directory
