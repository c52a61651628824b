import json
import os
from functools import partial

import pytest

from tests.support.jobs import ENVIRONMENT, JobFixture
from tiif_ray.executor.ray.cluster import connect_cluster

SECRET = "sk-never-to-be-seen"


@pytest.fixture(scope="module")
def ray_cluster():
    """One real Ray for a module's jobs, with two logical GPUs that have no device."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2}')
        patch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
        patch.setenv("GENERATOR_API_KEY", SECRET)
        with connect_cluster():
            yield


@pytest.fixture
def create_job(tmp_path):
    return partial(JobFixture, tmp_path, executor="inline")


@pytest.fixture
def job(create_job):
    return create_job()


@pytest.fixture
def run(cli):
    """`tiif-ray run --json`, with the parsed document as `scores`."""

    def run_job(job_file, *arguments, code=0):
        outcome = cli("run", job_file, "--json", *arguments)
        assert code in (None, outcome.code), outcome.err
        outcome.scores = json.loads(outcome.out)
        return outcome

    return run_job


@pytest.fixture(autouse=True)
def skip_slow_writes(request, monkeypatch):
    """The report and fsync take half of a small job's time, and have their own tests."""
    if "real_writes" not in request.fixturenames:
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        monkeypatch.setattr("tiif_ray.report.html.builder.save_report", lambda *arguments: None)


@pytest.fixture
def real_writes():
    """Opt out of `skip_slow_writes`."""
