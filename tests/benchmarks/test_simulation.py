import pytest

from benchmarks.simulation import FLUX, JUDGE_7B, JUDGE_72B, SANA, run_simulation

slow, soak = pytest.mark.slow, pytest.mark.soak


@pytest.mark.parametrize(
    ("gpu_count", "generator", "judge", "checkpoint_count", "image_count"),
    [
        (8, FLUX, JUDGE_7B, 8, 554),
        pytest.param(8, SANA, JUDGE_72B, 10, 5076, marks=slow),
        pytest.param(64, SANA, JUDGE_7B, 40, 5076, marks=soak),
        pytest.param(1, FLUX, JUDGE_7B, 40, 5076, marks=soak),
        pytest.param(64, FLUX, JUDGE_7B, 40, 5076, marks=soak),
        pytest.param(512, FLUX, JUDGE_7B, 40, 5076, marks=soak),
        pytest.param(512, FLUX, JUDGE_72B, 40, 5076, marks=soak),
        pytest.param(1, SANA, JUDGE_7B, 40, 5076, marks=soak),
    ],
)
def test_simulation_keeps_gpus_90_percent_useful(
    gpu_count, generator, judge, checkpoint_count, image_count
):
    result = run_simulation(gpu_count, generator, judge, checkpoint_count, image_count, seed=1)
    assert result.is_complete and result.verdict_count == checkpoint_count * image_count
    assert result.useful_gpu_seconds / result.reserved_gpu_seconds >= 0.9
    assert result.reserved_gpu_seconds / result.available_gpu_seconds >= 0.75
