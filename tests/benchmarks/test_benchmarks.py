"""The benchmarks' arithmetic, and each of them at toy size. No test depends on a speed."""

import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest
import torch

from benchmarks import __main__ as benchmarks
from benchmarks import baselines, gpu_check, overhead, random_models, swap, sweep
from benchmarks.flip_counts import count_flips
from benchmarks.timeline import Timeline, sample_gpu_utilization

# Millions of weights in the published models.
PUBLISHED = {
    "sana": {"transformer": 1604, "text_encoder": 2614, "vae": 312},
    "sdxl": {"unet": 2567, "text_encoder": 123, "text_encoder_2": 695, "vae": 84},
    "flux": {"transformer": 11901, "text_encoder": 123, "text_encoder_2": 4762, "vae": 84},
}


@pytest.fixture
def measure(capsys, tmp_path):
    def measure(*arguments, code=0):
        assert benchmarks.main([*arguments, "--json", f"--output-directory={tmp_path}"]) == code
        return json.loads(capsys.readouterr().out)

    return measure


def create_timeline(images, verdicts=(), judge_ready=0, gpu=()):
    """A job that made two images a batch, from the times at which its batches ended."""
    image_times = [[at for at in times for _ in "12"] for times in images]
    return Timeline(0, 999, image_times, verdicts, judge_ready, 2, {}, gpu)


def test_gpu_benchmarks_report_no_figure_without_a_gpu(measure, monkeypatch, capsys):
    monkeypatch.setattr(benchmarks, "has_gpu", bool)
    for name in ("denoiser", "sweep", "judge", "startup", "autoregressive", "swap"):
        result = measure(name)
        assert (result["ours"], result["baseline"], result["ratio"]) == (None, None, None)
        assert "a GPU" in result["not_measured"]
    benchmarks.main(["swap"])
    assert capsys.readouterr().out == "swap: not measured: it needs a GPU\n"


def test_all_continues_after_a_failure(measure, monkeypatch):
    monkeypatch.setattr(benchmarks, "BENCHMARKS", {"swap": (), "overhead": ()})
    monkeypatch.setattr(overhead, "run", lambda options: {"ratio": 2})
    results = measure("all", "--toy", "--suite", "absent.jsonl", code=1)
    assert "absent.jsonl: no such suite" in results["swap"]["not_measured"]
    assert results["overhead"] == {"ratio": 2, "toy": True}


def test_steady_rate_excludes_startup_and_swaps():
    job = create_timeline(
        [[100, 104, 108], [115, 119]], gpu=[(50, 0), (102, 1), (110, 0), (117, 0.8)]
    )
    rate, spans = job.get_steady_rate()
    assert (rate, job.get_busy_fraction(spans)) == (0.5, 0.9)
    assert swap.get_idle_seconds(job) == [3]


def test_sweep_rate_excludes_images_generated_before_the_judge_is_ready():
    batches = [[10, 11, 12, 16, 20]]
    overlapped = sweep.summarize_sweep(create_timeline(batches, [13], judge_ready=11.5))
    assert (overlapped["rate"], overlapped["overlapped"]) == (0.5, True)
    late = sweep.summarize_sweep(create_timeline(batches, range(31, 41), judge_ready=30))
    assert (late["rate"], late["overlapped"]) == (pytest.approx(1 / (1.25 + 1)), False)


def test_utilization_is_sampled_through_nvidia_smi(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\n[ "$3" = --id=5 ] && echo 93\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    with sample_gpu_utilization() as samples:
        for _ in range(600):
            time.sleep(0 if samples else 0.05)
    assert samples[0][1] == 0.93


def test_janus_baseline_generates_an_image_for_each_seed(tmp_path):
    random_models.write_janus(tmp_path / "janus", toy=True)
    images = [{"prompt": "a cat", "seed": n, "file": tmp_path / f"{n}.png"} for n in range(2)]
    baselines.generate_janus(str(tmp_path / "janus"), images, "cpu", "float32")
    assert len({image["file"].read_bytes() for image in images}) == 2


@pytest.mark.slow
def test_random_models_have_the_published_parameter_counts():
    with torch.device("meta"):
        for name, parts in PUBLISHED.items():
            pipeline = random_models.FACTORIES[name](toy=False)
            assert {p: round(getattr(pipeline, p).num_parameters() / 1e6) for p in parts} == parts
        assert round(random_models.create_janus(toy=False).num_parameters() / 1e9, 1) == 7.4


@pytest.mark.slow
def test_recompilations_are_counted_from_a_given_time(tmp_path):
    program = """if True:
        import time, torch
        double = torch.compile(lambda x: 2 * x, backend="eager")
        double(torch.ones(1)), double(torch.ones(1, 1))
        print(time.time())
        time.sleep(0.01)
        double(torch.ones(1)), double(torch.ones(1, 1, 1))
    """
    with swap.log_recompiles(log := tmp_path / "log"):
        middle = float(subprocess.check_output([sys.executable, "-c", program]))
    assert [swap.count_recompiles(log, at) for at in (middle - 60, middle, time.time())] == [
        2,
        1,
        0,
    ]


@pytest.mark.soak
def test_both_sides_of_the_cpu_sweep_do_the_same_work(measure):
    result = measure("cpu-sweep", "--toy")
    assert result["images"] == 6
    assert result["largest_pixel_difference"] <= 2
    assert result["same_answers"] > 0.9 and result["same_readings"] == 1


@pytest.mark.soak
def test_flip_counts_detect_changed_images_only():
    noise = {"settings": {"num_inference_steps": 1, "width": 64, "height": 64}}
    result = count_flips({"reference": {}, "batched": {}, "noise": {"model": noise}}, toy=True)
    assert result["batched"]["flipped"] == result["batched"]["largest_pixel_difference"] == 0
    assert result["batched"]["largest_p_yes_difference"] == 0
    assert result["noise"]["flipped"] > 0 and result["noise"]["largest_p_yes_difference"] > 0.1


@pytest.mark.soak
def test_watch_starts_each_worker_once(measure):
    result = measure("watch")
    assert [result[side]["workers_started"] for side in ("watch", "separate_runs")] == [3, 9]


@pytest.mark.soak
def test_autoregressive_runs_at_toy_size(measure):
    result = measure("autoregressive", "--toy")
    assert result["ratio"] == result["ours"] / result["baseline"] > 0
    assert (result["job"]["images"], result["job"]["gpu_busy"]) == (6, None)


@pytest.mark.soak
def test_swap_runs_at_toy_size(measure):
    result = measure("swap", "--toy", "--models", "flux")
    assert result["ratio"] == result["flux"]["reload_seconds"] / result["flux"]["idle_seconds"]
    assert result["flux"]["job"]["images"] == 24
    assert result["flux"]["recompilations"] is None  # Nothing was compiled, so 0 would say nothing.


@pytest.mark.soak
@pytest.mark.vllm
@pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed")
class TestWithVllm:
    def test_judge_runs_at_toy_size(self, measure):
        result = measure("judge", "--toy")
        assert result["ratio_to_official"] == result["ours"] / result["official"] > 0
        assert (result["job"]["images"], result["share_of_prefill_limit"]) == (6, None)

    def test_sweep_runs_at_toy_size(self, measure):
        result = measure("sweep", "--toy", "--models", "sana")
        sana = result["models"]["sana"]
        assert result["ratio"] == pytest.approx(sana["ours"]["rate"] / sana["peer"]["rate"])
        assert sana["ours"]["images"] == 12
        assert sana["ratio_to_tuned"] == sana["ours"]["rate"] / sana["tuned"]["rate"]

    def test_startup_runs_at_toy_size(self, measure):
        result = measure("startup", "--toy")
        assert 0 < result["warm"]["first_image_seconds"] <= result["ours"]


@pytest.mark.soak
@pytest.mark.parametrize("model", ["sana", "sdxl", "flux"])
def test_denoiser_candidates_equal_eager_mode(model, measure):
    for variant in measure("denoiser", "--toy", "--models", model)["models"][model].values():
        assert variant["relative_error"] < 1e-4


def test_gpu_check_continues_after_a_failure_and_keeps_logs(tmp_path, monkeypatch, capsys):
    def create_step(name, code):
        (tmp_path / f"{name}.py").write_text(f"print('{name} output')\n{code}")
        return lambda options: gpu_check.run_step([name], tmp_path / f"{name}.log", timeout=5)

    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(gpu_check, "run_tests", create_step("failing", "raise SystemExit(3)"))
    monkeypatch.setattr(gpu_check, "run_sweep", create_step("passing", ""))
    assert gpu_check.main(["--toy", f"--output-directory={tmp_path}"]) == 1
    assert "passing output" in capsys.readouterr().out
    assert (tmp_path / "failing.log").read_text() == "failing output\n"
