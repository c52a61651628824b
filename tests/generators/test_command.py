import ast
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.generation import create_spec, create_specs
from tiif_ray.errors import InputError, ModelError
from tiif_ray.generators.command.backend import ADAPTER_DIRECTORY

PROGRAM = Path(__file__).with_name("program.py")
COMMAND = [sys.executable, "-S", str(PROGRAM)]  # -S hides every installed package.


def generate_pixel(runner, spec, prompt="a cat", seed=7):
    (picture,) = runner.generate(spec, [prompt], [seed], expected_count=1)
    return picture.image.getpixel((2, 1)), [int(pid) for pid in picture.text.split()]


def wait_until_exited(pids):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_alive, pids))


@pytest.fixture
def checkpoints(tmp_path):
    for step in (10, 20):
        (tmp_path / f"step-{step}").write_text(str(step))
    return tmp_path / "step-*"


def test_one_process_serves_every_checkpoint_despite_its_output(runner, checkpoints):
    specs = create_specs(command=COMMAND, checkpoints=checkpoints, grid={"blue": [1, 2]})
    colors, pids = zip(*(generate_pixel(runner, spec) for spec in specs), strict=True)
    assert colors == ((10, 7, 1), (10, 7, 2), (20, 7, 1), (20, 7, 2))
    assert pids == (pids[0],) * 4
    assert generate_pixel(runner, create_spec(command=COMMAND))[0] == (255, 7, 0)


@pytest.mark.parametrize(
    ("prompt", "pattern"), [("crash", r"(?s)status 3.*kernel 7"), ("hang", "timeout=2")]
)
def test_crash_or_timeout_restarts_process_on_same_checkpoint(runner, checkpoints, prompt, pattern):
    spec = create_spec(command=COMMAND, checkpoints=checkpoints, last=1, timeout=2)
    _, pids = generate_pixel(runner, spec, "helper")
    with pytest.raises(RuntimeError, match=pattern):
        generate_pixel(runner, spec, prompt)
    assert wait_until_exited(pids)
    assert generate_pixel(runner, spec)[0] == (20, 7, 0)


def test_exception_fails_one_batch_and_keeps_process(runner):
    spec = create_spec(command=COMMAND)
    _, pids = generate_pixel(runner, spec)
    with pytest.raises(RuntimeError, match="KeyError: 'no such token'"):
        generate_pixel(runner, spec, "raise")
    assert generate_pixel(runner, spec)[1] == pids


def test_refusal_and_out_of_memory_reach_the_runner(runner):
    spec = create_spec(command=COMMAND, settings={"max_batch_size": 1})
    pictures = runner.generate(spec, ["forbidden", "a", "b"], [1, 2, 3], expected_count=3)
    assert [picture.refusal for picture in pictures] == ["policy", None, None]


def test_unloadable_checkpoint_fails_only_its_model(runner, checkpoints):
    checkpoints.with_name("step-10").write_text("garbage")
    corrupt_spec, valid_spec = create_specs(command=COMMAND, checkpoints=checkpoints)
    with pytest.raises(ModelError, match="garbage"):
        generate_pixel(runner, corrupt_spec)
    assert generate_pixel(runner, valid_spec)[0] == (20, 7, 0)


def test_startup_failure_reports_last_output(runner, tmp_path):
    (tmp_path / "broken.py").write_text("import flash_attn_that_is_absent")
    with pytest.raises(ModelError, match="No module named 'flash_attn_that_is_absent'"):
        generate_pixel(runner, create_spec(command=[sys.executable, str(tmp_path / "broken.py")]))


def test_children_exit_when_runner_closes(runner):
    _, pids = generate_pixel(runner, create_spec(command=COMMAND), "helper")
    runner.close()
    assert wait_until_exited(pids)


def test_children_exit_when_worker_is_killed():
    script = f"""
from tiif_ray.generators.command.subprocess_client import SubprocessClient
client = SubprocessClient({COMMAND!r}, {{"PYTHONPATH": {str(ADAPTER_DIRECTORY)!r}}})
request = {{"do": "generate", "seeds": [1], "settings": {{}}}}
reply = client.send_request(request | {{"prompts": ["helper"]}}, 60)
print(reply["pictures"][0]["text"], flush=True)
client.send_request(request | {{"prompts": ["hang"]}}, 600)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as worker:
        pids = [int(pid) for pid in worker.stdout.readline().split()]
        worker.kill()
    assert len(pids) == 2 and wait_until_exited(pids)


def test_command_without_any_known_file_is_rejected():
    with pytest.raises(InputError, match="code"):
        create_spec(command="my-lab-adapter --fast")


@pytest.mark.parametrize("file", sorted(ADAPTER_DIRECTORY.glob("*.py")), ids=lambda file: file.name)
def test_adapter_parses_on_python_3_8(file):
    assert ast.parse(file.read_text(), feature_version=(3, 8)).body
