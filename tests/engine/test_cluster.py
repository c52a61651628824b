import contextlib
import json
import os
import re
import shutil
import subprocess
from functools import partial

import pytest

from tests.support.jobs import ROOT, JobFixture, get_type_scores, start_command, wait_until
from tests.support.nodes import BIN, LocalCluster, filter_by_title

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def nodes():
    with contextlib.closing(LocalCluster(dashboard=True)) as nodes:
        yield nodes


@pytest.fixture
def two_workers(nodes):
    while len(nodes.workers) < 2:
        nodes.add_node()
    return nodes


def submit_job(nodes, job, *arguments, directory=ROOT, **environment):
    """Run the README's `ray job submit` command from `directory`."""
    readme = (ROOT / "README.md").read_text().replace("\\\n", " ")
    command = re.search(r"^ray job submit .*", readme, re.M)[0].split()
    command[command.index("--address") + 1] = nodes.dashboard
    command[command.index("--runtime-env") + 1] = ROOT / "cluster/runtime-env.yaml"
    return subprocess.Popen(
        [*command[: command.index("run") + 1], job, *arguments],
        cwd=directory,
        env=os.environ | nodes.environment | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_run_waits_for_gpus_and_uses_the_nodes_that_join(tmp_path, nodes):
    assert not nodes.workers
    fixture = JobFixture(tmp_path, prompts=100, delay=0.15)
    fixture.job["judge"] |= {"device": "gpu", "options": {"log": str(fixture.log)}}
    with (tmp_path / "err").open("w") as stderr:
        driver = start_command(
            "run",
            fixture.write_job(resources={}, ocr=None),
            environment=nodes.driver_environment,
            stderr=stderr,
        )
    wait_until(lambda: "Waiting for GPU nodes" in (tmp_path / "err").read_text())
    get_status = partial(
        subprocess.check_output, [BIN / "ray", "status"], env=os.environ | nodes.driver_environment
    )
    wait_until(
        lambda: re.search(rb"'GPU': 1.*pending", get_status()), 60
    )  # What an autoscaler sees.
    nodes.add_node()
    wait_until(fixture.count_generated)
    nodes.add_node()
    driver.communicate(timeout=300)
    assert driver.returncode == 0, (tmp_path / "err").read_text()
    assert len({event["node"] for event in fixture.read_events("generate")}) == 2


def test_submitted_job_uses_every_node_and_logs_plain_lines(tmp_path, two_workers):
    fixture = JobFixture(tmp_path, prompts=60, delay=0.1)
    process = submit_job(two_workers, fixture.write_job(resources={}))
    log = process.communicate(timeout=300)[0]
    assert process.returncode == 0 and "succeeded" in log, log
    assert len({event["node"] for event in fixture.read_events("generate")}) == 2
    assert re.search(r"generate \d+/240.* \| judge \d+/240", log) and "p/step-2" in log
    assert "\r" not in log and "Traceback" not in log
    models = json.loads((fixture.out / "scores.json").read_text())["models"]
    assert get_type_scores(models["p/step-1"]) == fixture.get_expected_scores(0.2)


def test_submitted_job_fails_if_out_is_inside_the_upload(tmp_path, two_workers):
    fixture = JobFixture(tmp_path)
    arguments = [
        "-o",
        "install",
        f"BIN={BIN}",
        f"ADDRESS={two_workers.dashboard}",
        f"JOB={fixture.write_job()}",
    ]
    process = subprocess.run(
        ["make", "submit", *arguments, "ARGS=--out runs/here"],
        cwd=ROOT,
        env=os.environ | two_workers.environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode != 0 and "failed" in process.stdout
    assert "inside the job's temporary working directory" in process.stdout


def test_submission_without_the_token_is_rejected(tmp_path, two_workers):
    fixture = JobFixture(tmp_path)
    process = submit_job(two_workers, fixture.write_job(), RAY_AUTH_TOKEN="not-the-token")
    assert "Authentication" in process.communicate(timeout=120)[0]
    assert process.returncode != 0 and not fixture.out.exists()


def test_ray_job_stop_saves_finished_work_and_leaves_no_actor(tmp_path, two_workers, cli):
    fixture = JobFixture(tmp_path, prompts=300, delay=0.1)
    process = submit_job(two_workers, fixture.write_job(resources={}))
    job_id = next(
        match[0] for line in process.stdout if (match := re.search(r"raysubmit_\w+", line))
    )
    wait_until(lambda: len(fixture.read_events("judge")) > 30)
    stop = [BIN / "ray", "job", "stop", "--address", two_workers.dashboard, job_id]
    subprocess.run(stop, env=os.environ | two_workers.environment, check=True, capture_output=True)
    process.communicate(timeout=120)
    for name in ("GeneratorActor", "EvaluatorActor", "CollectorActor", "GpuReservation"):
        wait_until(
            lambda name=name: not filter_by_title(two_workers.list_processes(), f"ray::{name}"), 30
        )
    status = json.loads(cli("status", fixture.out, "--json").out)
    assert status["state"] == "stopped" and "SIGTERM" in status["cause"]
    assert sum(model["images"] for model in status["models"]) >= fixture.count_generated() - 16


def test_doctor_checks_every_node_and_runs_the_smoke_test_on_them(tmp_path, two_workers):
    fixture = JobFixture(tmp_path)
    arguments = ("doctor", fixture.write_job(resources={}), "--smoke", "--json")
    process = start_command(*arguments, environment=two_workers.driver_environment)
    document = json.loads(process.communicate()[0])
    checks = {check["name"]: check for check in document["checks"]}
    assert [check for check in checks.values() if not check["passed"]] == []
    assert {event["gpus"] for event in fixture.read_events("generate")} == {"0"}
    assert document["estimate"]["gpu_hours"] > 0 and not fixture.out.exists()
    assert process.returncode == 0 and checks["nodes"]["detail"].count("1 GPU(s)") == 2
    assert "colocated" in checks["placement"]["detail"]


def test_submitted_job_names_the_upload_if_gitignore_omitted_its_weights(tmp_path, two_workers):
    fixture = JobFixture(tmp_path, skills=())
    (fixture.get_checkpoint(1)).mkdir()
    (fixture.get_checkpoint(1) / "config.json").write_text("{}")
    (fixture.get_checkpoint(1) / "model.safetensors").write_text("0.5")
    (tmp_path / ".gitignore").write_text("*.safetensors\n")
    job = fixture.write_job(out=str(fixture.out)).name
    process = submit_job(two_workers, job, directory=tmp_path)
    log = process.communicate(timeout=120)[0]
    assert process.returncode != 0 and "--working-dir upload" in log, log
    assert not fixture.out.exists()


@pytest.mark.parametrize("hidden", ["out", "ckpt"])
def test_run_rejects_a_directory_that_one_node_cannot_read(tmp_path, two_workers, hidden):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-m", "true"]).returncode:
        pytest.skip("a node-local directory needs a mount namespace")
    fixture = JobFixture(tmp_path)
    (tmp_path / hidden).mkdir(exist_ok=True)
    private_mount = [
        "unshare",
        "-m",
        "sh",
        "-c",
        'mount -t tmpfs none "$0" && exec "$@"',
        tmp_path / hidden,
    ]
    two_workers.add_node(prefix=private_mount)
    try:
        process = start_command(
            "run", fixture.write_job(resources={}), environment=two_workers.driver_environment
        )
        stderr = process.communicate(timeout=120)[1]
    finally:
        two_workers.remove_node(two_workers.workers[-1])
    assert process.returncode == 2 and "cannot read" in stderr and "s3://" in stderr
    assert not fixture.log.exists()
