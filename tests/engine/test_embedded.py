"""`run` as a process on the embedded Ray: signals, concurrent jobs, storage faults and sockets."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.jobs import ENVIRONMENT, JobFixture, get_type_scores, start_command, wait_until
from tests.support.nodes import find_free_port, get_process_tree, kill_processes

pytestmark = pytest.mark.slow


def wait_for_exit(fixture, process, code=0):
    stdout, stderr = process.communicate(timeout=300)
    assert process.returncode == code, stderr
    if code == 0:
        assert get_type_scores(
            json.loads(stdout)["models"]["p/step-2"]
        ) == fixture.get_expected_scores(0.9)
    return stderr


def has_exited(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_run_stopped_by_a_signal_leaves_no_process_and_resumes(tmp_path, signal_number):
    fixture = JobFixture(tmp_path, prompts=60, delay=0.05)
    process = start_command("run", fixture.write_job(), "--json")
    wait_until(lambda: fixture.count_generated() > 100)
    processes = get_process_tree(process)
    try:
        if signal_number == signal.SIGINT:
            os.killpg(process.pid, signal_number)  # As a terminal does.
            stderr = wait_for_exit(fixture, process, code=1)
            assert "SIGINT" in stderr and "Traceback" not in stderr
        else:
            process.kill()
            process.wait()
        wait_until(lambda: all(map(has_exited, processes)), 90)
    finally:
        kill_processes(processes)
    wait_for_exit(fixture, start_command("run", fixture.write_job(), "--json"))
    assert fixture.count_generated() <= 240 + (8 if signal_number == signal.SIGINT else 80)


def test_concurrent_runs_on_one_directory_agree_while_status_reads_it(tmp_path, cli):
    fixture = JobFixture(tmp_path, skills=(0.2, 0.9, 0.4, 0.6), prompts=40, delay=0.08)
    job = fixture.write_job()
    jobs = [
        start_command("run", job, "--json", "--set", f"models.0.batch_size={n}") for n in (3, 7)
    ]
    wait_until(fixture.count_generated)
    images, judged = [0], [0]
    while any(process.poll() is None for process in jobs):
        models = json.loads(cli("status", fixture.out, "--json").out)["models"]
        images.append(sum(model["images"] for model in models))
        judged.append(sum(model["judged"] for model in models))
    for process in jobs:
        wait_for_exit(fixture, process)
    for counts in (images, judged):
        assert counts == sorted(counts) and counts[-1] == 320
    assert len(set(zip(images, judged, strict=True))) > 3


def test_run_exits_1_on_a_full_disk_and_resumes_completely(tmp_path):
    fixture = JobFixture(tmp_path, prompts=100)
    fixture.out.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=600k", "none", fixture.out]).returncode:
        pytest.skip("mounting a small tmpfs needs privileges")
    try:
        job = fixture.write_job(resources={"storage_wait": 2})
        stderr = wait_for_exit(fixture, start_command("run", job, "--json"), code=1)
        assert "No space left on device" in stderr and "Traceback" not in stderr
        subprocess.run(["mount", "-o", "remount,size=64m", fixture.out], check=True)
        wait_for_exit(fixture, start_command("run", job, "--json"))
    finally:
        subprocess.run(["umount", "--lazy", fixture.out], check=True)


def test_run_on_s3_survives_an_outage(tmp_path, cli, monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    port = find_free_port()
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_REGION": "us-east-1"}
    for name, value in (keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}).items():
        monkeypatch.setenv(name, value)
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    try:
        boto3.client("s3", region_name="us-east-1").create_bucket(Bucket="evals")
        fixture = JobFixture(tmp_path, prompts=30, delay=0.05)
        process = start_command("run", fixture.write_job(out="s3://evals/run"), "--json")
        wait_until(lambda: fixture.count_generated() > 20)
        server.stop()  # Its objects are retained.
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(8)
        server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
        server.start()
        wait_for_exit(fixture, process)
        assert fixture.count_generated() == 120
        scores = json.loads(cli("score", "s3://evals/run", "--json").out)
        assert get_type_scores(scores["models"]["p/step-1"]) == fixture.get_expected_scores(0.2)
        assert cli("status", "s3://evals/run").code == 0
    finally:
        server.stop()


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_embedded_ray_uses_only_loopback_and_workers_keep_the_users_home(tmp_path):
    fixture, trace = JobFixture(tmp_path), tmp_path / "trace"
    # Without the test suite's own settings: the product must set them itself.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect", "-o", trace]
    command = [*strace, sys.executable, "-m", "tiif_ray", "run", fixture.write_job()]
    subprocess.run(command, env=environment | ENVIRONMENT, check=True, capture_output=True)
    calls = re.findall(r'(bind|connect)\(.*?port=htons\((\d+)\).*?"([^"]+)"', trace.read_text())
    assert len(calls) > 10
    loopback = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert {
        call for call in calls if call[2] not in loopback and call[:2] != ("bind", "0")
    } == set()
    assert {event["home"] for event in fixture.read_events("generator_start")} == {str(Path.home())}


def test_embedded_ray_rejects_a_client_without_the_token(tmp_path):
    fixture = JobFixture(tmp_path, prompts=200, delay=0.2)
    process = start_command("run", fixture.write_job())
    try:
        wait_until(fixture.count_generated)
        processes = [p for p in get_process_tree(process) if not has_exited(p)]
        listeners = {
            (p.name(), c.laddr)
            for p in processes
            for c in p.net_connections()
            if c.status == "LISTEN"
        }
        assert {address.ip.removeprefix("::ffff:") for _, address in listeners} == {"127.0.0.1"}
        [port] = [address.port for name, address in listeners if name == "gcs_server"]
        script = (
            f"from ray._raylet import GcsClient; GcsClient('127.0.0.1:{port}').get_all_node_info()"
        )
        client = subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | {"RAY_AUTH_TOKEN": "wrong-token"},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert client.returncode and "authentic" in client.stderr.lower()
    finally:
        kill_processes(get_process_tree(process))
        process.communicate()
