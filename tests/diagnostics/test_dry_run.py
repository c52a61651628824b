import json

import pytest

from tiif_ray.diagnostics import dry_run

RELEASED_KEYS = {"out", "has_work", "needs_gpu", "models", "images", "questions", "paid_calls"}
RELEASED_KEYS |= {"placement", "disk_bytes", "seconds", "race"}


def get_report(cli, job):
    outcome = cli("run", job, "--dry-run", "--json")
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)


def test_dry_run_keeps_its_released_keys_and_writes_nothing(cli, write_job, tmp_path):
    report = get_report(cli, write_job(settings={"width": 100, "height": 10}))
    assert report.keys() >= RELEASED_KEYS
    assert report["models"][0].keys() >= {"name", "suite", "weights_known", "images", "questions"}
    assert (report["images"], report["questions"]) == (
        {"to_do": 8, "done": 0},
        {"to_do": 16, "done": 0},
    )
    assert (report["disk_bytes"], report["seconds"]) == (8 * 1700, None)
    assert not (tmp_path / "runs").exists()


def test_dry_run_names_the_change_that_causes_another_evaluation(cli, write_job):
    assert cli("run", write_job(settings={"strength": 4})).code == 0
    report = get_report(cli, write_job(settings={"strength": 4}))
    assert not report["has_work"] and not any(model["changes"] for model in report["models"])
    job = write_job(settings={"strength": 5})
    report = get_report(cli, job)
    [change] = report["models"][0]["changes"]
    assert "strength" in change and change in cli("run", job, "--dry-run").out
    assert report["seconds"] > 0


def test_dry_run_detects_smaller_differences_with_more_samples(cli, write_job):
    one, many = (
        get_report(cli, write_job(suite="starter", ocr=None, samples=samples))[
            "detectable_difference"
        ]
        for samples in (1, 8)
    )
    assert 0 < many["starter"] < one["starter"] < 0.5


def test_dry_run_estimates_the_confirmation_separately(cli, write_job):
    report = get_report(cli, write_job(suite="starter", ocr=None, confirm={"top": 2}))
    assert report["detectable_difference"]["confirmation"] > 0
    assert report["confirmation_images"] == 2 * 162


@pytest.mark.parametrize(("free_bytes", "is_warned"), [(1000, True), (10**12, False)])
def test_dry_run_compares_its_estimate_with_free_space(
    cli, write_job, monkeypatch, free_bytes, is_warned
):
    monkeypatch.setattr(dry_run, "get_free_bytes", lambda location: free_bytes)
    assert get_report(cli, write_job())["free_disk_bytes"] == free_bytes
    assert ("keep_images" in cli("run", write_job(), "--dry-run").out) == is_warned
