import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=50, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

ROOT = Path(__file__).parents[1]

os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    DO_NOT_TRACK="1",
    AWS_EC2_METADATA_DISABLED="true",
)
os.environ.pop("RAY_ADDRESS", None)
# httpcore2 passes a connection's timeout to epoll, which raises OverflowError above 2**31 ms.
MAX_HUB_TIMEOUT_S = 2_000_000
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > MAX_HUB_TIMEOUT_S:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(MAX_HUB_TIMEOUT_S)


@pytest.fixture(scope="session")
def shared_data():
    """The directory that holds other people's benchmark data."""
    directory = Path(os.environ.get("TIIF_RAY_TEST_DATA", ROOT.parent / "shared"))
    if not (directory / "tiif-bench").is_dir():
        pytest.skip(
            "no benchmark data: set TIIF_RAY_TEST_DATA to the directory holding tiif-bench/"
        )
    return directory


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache for each test, in place of the user's."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TIIF_RAY_CACHE", str(directory))
    return directory


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs a `tiif-ray` command in this process."""
    from tiif_ray.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run
