import errno
import json
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

import tiif_ray
from tests.support import fakes
from tests.support.hub_server import HubServer
from tests.support.jobs import JobFixture, get_type_scores, start_command, write_suite
from tiif_ray.executor.inline import InlineExecutor
from tiif_ray.suites.items import Items
from tiif_ray.suites.loader import load_suite


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    job = JobFixture(tmp_path_factory.mktemp("finished"), executor="inline")
    job.first_scores = tiif_ray.evaluate(job.write_job()).scores
    shutil.copytree(job.out, job.directory / "pristine")
    return job


@pytest.fixture
def rerun(finished):
    """The finished job, with a fresh copy of its run directory and an empty log."""
    shutil.rmtree(finished.out)
    shutil.copytree(finished.directory / "pristine", finished.out)
    finished.log.unlink(missing_ok=True)
    return finished


def test_sweep_scores_match_backend_outputs(finished):
    models = finished.first_scores["models"]
    assert get_type_scores(models["p/step-1"]) == finished.get_expected_scores(0.2)
    assert get_type_scores(models["p/step-2"]) == finished.get_expected_scores(0.9)
    assert models["p/step-2"]["ocr"]["gned"]["short"] < models["p/step-1"]["ocr"]["gned"]["short"]
    assert finished.first_scores["work"] == {"generated": 24, "judged": 48, "reused": 0}
    saved = json.loads((finished.directory / "pristine/scores.json").read_text())
    assert saved["models"]["p/step-1"]["overall"] == models["p/step-1"]["overall"]
    assert (finished.directory / "pristine/report.html").stat().st_size > 10_000


def test_finished_job_does_no_work_and_imports_neither_ray_nor_torch(rerun):
    process = start_command(
        "run", rerun.write_job(), "--json", environment={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert json.loads(out)["work"] == {"generated": 0, "judged": 0, "reused": 24}
    imported = {line.split("|")[-1].strip() for line in err.splitlines()}
    assert "pyarrow" in imported
    assert not imported & {"ray", "torch"}
    assert not rerun.log.exists()


def test_new_judge_reuses_images_and_keeps_earlier_verdicts(rerun, run, cli):
    scores = run(rerun.write_job(), "--set", "judge.options.noise=0.4").scores
    assert scores["work"] == {"generated": 0, "judged": 48, "reused": 24}
    assert not rerun.read_events("generator_start") and not rerun.read_events("ocr_start")
    assert get_type_scores(scores["models"]["p/step-2"]) == rerun.get_expected_scores(
        0.9, noise=0.4
    )
    [other] = scores["others"]
    earlier = json.loads(cli("score", rerun.out, "--judge", other["judge"], "--json").out)
    assert get_type_scores(earlier["models"]["p/step-2"]) == rerun.get_expected_scores(0.9)


def test_cache_key_depends_on_content_not_path_or_name(rerun, run):
    moved = shutil.copytree(rerun.directory / "ckpt", rerun.directory / "moved")
    (moved / "step-1").write_text("0.6")
    entry = rerun.entry | {"checkpoints": "moved/step-*", "batch_size": 3}
    scores = run(rerun.write_job(models=[entry, entry | {"name": "duplicate"}])).scores
    assert scores["work"]["generated"] == 12
    for name in ("p", "duplicate"):
        assert get_type_scores(scores["models"][f"{name}/step-1"]) == rerun.get_expected_scores(0.6)
        assert get_type_scores(scores["models"][f"{name}/step-2"]) == rerun.get_expected_scores(0.9)


def test_overwritten_checkpoint_with_same_size_and_mtime_is_evaluated_again(job, run):
    run(job.write_job(ocr=None))
    before = job.get_checkpoint(1).stat()
    job.get_checkpoint(1).write_text("0.8")
    os.utime(job.get_checkpoint(1), ns=(before.st_atime_ns, before.st_mtime_ns))
    scores = run(job.write_job(ocr=None)).scores
    assert scores["work"] == {"generated": 12, "judged": 24, "reused": 12}
    assert get_type_scores(scores["models"]["p/step-1"]) == job.get_expected_scores(0.8)


def test_larger_suite_and_more_samples_reuse_stored_images(rerun, run):
    write_suite(rerun.directory / "larger.jsonl", prompts=8)
    suites = ["larger.jsonl", {"suite": "suite.jsonl", "samples": 2}]
    scores = run(rerun.write_job(suite=suites)).scores
    assert scores["work"]["generated"] == 2 * (4 + 12)
    assert scores["suites"]["larger"]["models"]["p/step-1"]["images"] == 16
    assert get_type_scores(
        scores["suites"]["suite"]["models"]["p/step-1"]
    ) == rerun.get_expected_scores(0.2, samples=2)


def test_only_judge_needs_no_checkpoints(job, run):
    first = run(job.write_job(), "--only", "generate").scores
    assert first["work"] == {"generated": 24, "judged": 0, "reused": 0}
    assert first["models"]["p/step-1"]["overall"] == {"short": None, "long": None}
    assert not job.read_events("judge_start")
    shutil.rmtree(job.directory / "ckpt")
    job.out.rename(job.directory / "moved")
    scores = run(job.write_job(out="moved"), "--only", "judge").scores
    assert scores["work"] == {"generated": 0, "judged": 48, "reused": 24}
    assert get_type_scores(scores["models"]["p/step-2"]) == job.get_expected_scores(0.9)


def corrupt_verdict_segment(job):
    segment = next(p for p in job.out.glob("records/*/verdicts-*") if len(p.parent.name) == 32)
    segment.write_bytes(segment.read_bytes()[:-9] + b"x" * 9)
    return segment


def test_corrupt_segment_is_quarantined_after_a_storage_error(rerun, run, monkeypatch):
    segment, replace = corrupt_verdict_segment(rerun), os.replace
    content, errors = segment.read_bytes(), [OSError(errno.ENOSPC, "No space left on device")]

    def fail_once(source, target, **options):
        if "damaged" in Path(target).parts and errors:
            raise errors.pop()
        replace(source, target, **options)

    monkeypatch.setattr(os, "replace", fail_once)
    run(rerun.write_job())
    assert not errors and not segment.exists()
    assert [path.read_bytes() for path in rerun.out.glob("damaged/*")] == [content]


def test_corrupt_segments_and_images_are_regenerated(rerun, run):
    segment = corrupt_verdict_segment(rerun)
    for image in rerun.out.glob("images/*/*.png"):
        image.write_bytes(image.read_bytes()[:40])
    outcome = run(rerun.write_job())
    assert segment.name in outcome.err
    assert outcome.scores["work"]["generated"] == 12
    for name, model in rerun.first_scores["models"].items():
        assert get_type_scores(outcome.scores["models"][name]) == get_type_scores(model)
    assert run(rerun.write_job()).scores["work"] == {"generated": 0, "judged": 0, "reused": 24}


def test_unstored_images_are_regenerated_for_new_judge(job, run):
    scores = run(job.write_job(keep_images=False)).scores
    assert get_type_scores(scores["models"]["p/step-1"]) == job.get_expected_scores(0.2)
    assert len(list(job.out.glob("images/*/*"))) == 3  # The control images.
    assert run(job.write_job(keep_images=False)).scores["work"]["generated"] == 0
    scores = run(job.write_job(keep_images=False), "--set", "judge.options.noise=0.4").scores
    assert scores["work"]["generated"] == 24
    assert get_type_scores(scores["models"]["p/step-1"]) == job.get_expected_scores(0.2, noise=0.4)


def test_image_directory_rejudges_only_changed_files(job, run):
    items, files = Items(load_suite(str(job.directory / "suite.jsonl"))), []
    for item, seed in zip(items.rows, items.seeds, strict=True):
        directory = (
            job.directory / "images" / item.prompt.type / "mj" / f"{item.length}_description"
        )
        directory.mkdir(parents=True, exist_ok=True)
        files.append(directory / f"{item.prompt.index}.png")
        fakes.render_image(seed, 0.5).save(files[-1])
    contents = [path.read_bytes() for path in files]
    files[0].write_bytes(b"not an image")
    files[1].unlink()
    job_file = job.write_job(models=[{"name": "mj", "images": "images"}])

    outcome = run(job_file, code=1)
    assert "numeracy/mj/long_description/0.png" in outcome.err
    assert str(files[0]) in outcome.err
    scores = get_type_scores(outcome.scores["models"]["mj"])
    assert scores["numeracy"] == {"short": None, "long": None}
    assert scores["text"] == job.get_expected_scores(0.5)["text"]

    for path, data in zip(files, contents, strict=True):
        path.write_bytes(data)
    scores = run(job_file).scores
    assert (scores["work"]["generated"], scores["work"]["judged"]) == (0, 4)
    assert get_type_scores(scores["models"]["mj"]) == job.get_expected_scores(0.5)


def test_dry_run_counts_remaining_work_and_writes_nothing(rerun, run):
    before = sorted(rerun.out.rglob("*"))
    report = run(rerun.write_job(samples=3), "--dry-run").scores
    assert report["images"] == {"to_do": 48, "done": 24}
    assert report["questions"] == {"to_do": 96, "done": 48}
    assert report["has_work"] and report["seconds"] > 0 and report["disk_bytes"] > 0
    assert report["placement"].keys() == {"generate", "judge", "ocr"}
    assert not run(rerun.write_job(), "--dry-run").scores["has_work"]
    assert sorted(rerun.out.rglob("*")) == before and not rerun.log.exists()


def test_status_reports_stage_and_model_counts(rerun, cli):
    status = json.loads(cli("status", rerun.out, "--json").out)
    assert status["state"] == "finished"
    assert status["stages"]["judge"]["done"] == 24
    assert [(m["name"], m["judged"]) for m in status["models"]] == [
        ("p/step-1", 12),
        ("p/step-2", 12),
    ]


def test_recorded_job_reruns_with_no_work(rerun, run, tmp_path):
    [record] = rerun.out.glob("jobs/*")
    (tmp_path / "copy.yaml").write_text(json.dumps(json.loads(record.read_text())["job"]))
    assert run(tmp_path / "copy.yaml").scores["work"] == {"generated": 0, "judged": 0, "reused": 24}


def test_keep_images_true_regenerates_unstored_images(job, run):
    run(job.write_job(keep_images=False))
    # The regenerated images are identical, so their verdicts still apply.
    assert run(job.write_job()).scores["work"] == {"generated": 24, "judged": 0, "reused": 0}
    assert run(job.write_job()).scores["work"]["generated"] == 0


def test_regenerated_images_that_differ_are_judged_again(job, run, monkeypatch):
    run(job.write_job(keep_images=False))
    render_image = fakes.render_image
    monkeypatch.setattr(fakes, "render_image", lambda seed, _skill: render_image(seed, 1))
    scores = run(job.write_job()).scores
    assert get_type_scores(scores["models"]["p/step-1"]) == job.get_expected_scores(1)


def test_suites_with_equal_prompts_share_images_and_all_complete(job, run):
    names = [f"suite-{n}.jsonl" for n in range(6)]
    for n, name in enumerate(names):
        write_suite(job.directory / name, question=f"Is thing {{}} number {n}?")
    scores = run(job.write_job(suite=names)).scores
    assert (scores["work"]["generated"], scores["work"]["judged"]) == (24, 6 * 48)
    for name, document in zip(names, scores["suites"].values(), strict=True):
        expected = job.get_expected_scores(0.9, suite=name)
        assert get_type_scores(document["models"]["p/step-2"]) == expected


def test_one_plugin_class_serves_as_judge_and_ocr(job, run):
    config = {"backend": "tests.support.fakes:FakeJudgeAndOcr"}
    model = run(job.write_job(judge=config, ocr=config)).scores["models"]["p/step-2"]
    assert get_type_scores(model) == job.get_expected_scores(0.9)
    assert model["ocr"]["recall"]["short"] is not None


@pytest.mark.parametrize(("grid", "suffix"), [({}, ""), ({"steps": [4]}, "/steps=4")])
def test_rotated_checkpoint_keeps_its_name_from_another_directory(job, run, grid, suffix):
    job.entry |= {"checkpoints": ["ckpt/step-*", "other/step-*"], "grid": grid}
    (job.directory / "other").mkdir()
    (job.directory / "other/step-0").write_text("0.5")
    run(job.write_job())
    job.get_checkpoint(1).unlink()
    (job.directory / "other/step-1").write_text("1")
    skills = {"step-1": 0.2, "ckpt/step-2": 0.9, "other/step-0": 0.5, "other/step-1": 1}
    for expected_count in (12, 0):
        scores = run(job.write_job()).scores
        assert scores["work"]["generated"] == expected_count
        assert {name: get_type_scores(model) for name, model in scores["models"].items()} == {
            f"p/{label}{suffix}": job.get_expected_scores(skill) for label, skill in skills.items()
        }


def test_hub_checkpoints_of_several_patterns_keep_their_names(job, tmp_path):
    for name, skill in (("first/step-1", "0.2"), ("second/step-2", "0.9")):
        path = tmp_path / "hub/lab" / name
        path.parent.mkdir(parents=True)
        path.write_text(skill)
    job.entry["checkpoints"] = ["hf://lab/first/step-*", "hf://lab/second/step-*"]
    script = """
import sys, tiif_ray
for _ in range(2):
    print(*tiif_ray.evaluate(sys.argv[1]).scores["models"])
"""
    with HubServer(tmp_path / "hub", tmp_path / "cache") as hub:
        process = hub.run_client(script, job.write_job(ocr=None))
    assert process.stdout.splitlines() == ["p/step-1 p/step-2"] * 2, process.stderr


def test_stored_score_survives_chmod_stop_and_deletion(job, run):
    run(job.write_job())
    job.get_checkpoint(1).chmod(0o600)
    with pytest.raises(KeyboardInterrupt), pytest.MonkeyPatch.context() as patch:
        patch.setattr(InlineExecutor, "poll", Mock(side_effect=KeyboardInterrupt))
        tiif_ray.evaluate(job.write_job())
    job.get_checkpoint(1).unlink()
    scores = run(job.write_job()).scores
    assert get_type_scores(scores["models"]["p/step-1"]) == job.get_expected_scores(0.2)


@pytest.mark.parametrize("change", ["judge", "question", "scorer"])
def test_rotated_checkpoint_is_evaluated_on_stored_images(job, run, change):
    run(job.write_job())
    job.get_checkpoint(1).unlink()
    noise = job.job["judge"]["options"]["noise"] = 0.1 if change == "question" else 0.4
    if change == "question":
        write_suite(job.directory / "suite.jsonl", question="Is thing {} really green?")
    elif change == "scorer":
        job.job["scorers"] = [{"name": "green", "backend": "tests.support.fakes:FakeScorer"}]
    assert run(job.write_job(), "--dry-run").scores["questions"]["to_do"] == 48
    scores = run(job.write_job()).scores
    assert scores["work"]["generated"] == 0 and len(scores["ranking"]) == 2
    assert get_type_scores(scores["models"]["p/step-1"]) == job.get_expected_scores(
        0.2, noise=noise
    )


def test_null_judge_runs_scorers_alone(job):
    scorers = [{"name": name, "backend": "tests.support.fakes:FakeScorer"} for name in "ab"]
    results = tiif_ray.evaluate(job.write_job(judge=None, ocr=None, scorers=scorers))
    assert results.complete and not job.read_events("judge_start")
    table = results.suites[0].read_item_results(results.suites[0].models[1])
    assert table["rating:a"].null_count == 0 and table["rating:a"] == table["rating:b"]
