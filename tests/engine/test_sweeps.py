"""Subsets, races, confirmation and trackers, on the inline executor."""

import pytest

import tiif_ray
from tests.support import fakes
from tests.support.jobs import get_type_scores, write_suite
from tiif_ray.api import run_engine
from tiif_ray.config.loader import load_job
from tiif_ray.engine.engine import EvalEngine
from tiif_ray.errors import InputError
from tiif_ray.report.trackers import Trackers


@pytest.fixture
def race_job(create_job):
    job = create_job(skills=(0.05, 0.15, 0.9, 0.95), prompts=80)
    job.entry["batch_size"] = 32
    job.job |= {"ocr": None, "keep_images": False}
    return job


def test_subset_is_scored_under_own_name_and_reused_by_full_suite(job, run):
    scores = run(job.write_job(subset={"types": "text", "lengths": "short"})).scores
    assert "subset" in scores["suite"] and scores["work"]["generated"] == 6
    assert run(job.write_job()).scores["work"] == {"generated": 18, "judged": 36, "reused": 6}


def test_designer_prompt_shares_one_image_between_lengths(create_job, run, shared_data):
    job = create_job(skills=(0.5,))
    suite = str(shared_data / "tiif-bench/data/testmini_prompts")
    scores = run(job.write_job(suite=suite, keep_images=False)).scores
    [model] = scores["models"].values()
    assert (scores["work"]["generated"], model["images"]) == (529, 554)
    assert model["dimensions"]["designer"]["short"] == model["dimensions"]["designer"]["long"]


def test_race_drops_losers_keeps_baseline_and_can_be_completed(race_job, run):
    job_file = race_job.write_job(race={"keep": 2}, baseline="p/step-1")
    raced = run(job_file).scores
    models = raced["models"]
    assert [model["complete"] for model in models.values()] == [True, False, True, True]
    assert models["p/step-2"]["overall"] == {"short": None, "long": None}
    assert get_type_scores(models["p/step-4"]) == race_job.get_expected_scores(0.95)
    assert run(job_file).scores["work"]["generated"] == 0

    completed = run(race_job.write_job()).scores
    assert raced["work"]["generated"] + completed["work"]["generated"] == 4 * 160
    assert get_type_scores(completed["models"]["p/step-2"]) == race_job.get_expected_scores(0.15)


def test_race_reinstates_dropped_models_when_leaders_are_deleted(race_job, run, monkeypatch):
    load = fakes.FakeGenerator.load
    for step, skill in enumerate((0.9, 0.95, 0.05, 0.3), 1):
        race_job.get_checkpoint(step).write_text(str(skill))

    def delete_leaders_after_first_round(self, checkpoint):
        for step in (1, 2) if race_job.count_generated() >= 4 * 32 else ():
            race_job.get_checkpoint(step).unlink(missing_ok=True)
        load(self, checkpoint)

    monkeypatch.setattr(fakes.FakeGenerator, "load", delete_leaders_after_first_round)
    scores = run(race_job.write_job(race={"keep": 2}), code=1).scores
    assert [row["model"] for row in scores["ranking"]] == ["p/step-4", "p/step-3"]


@pytest.mark.parametrize("race", [None, {"keep": 1}])
def test_confirm_evaluates_finalists_and_baseline_on_new_seeds(race_job, run, race):
    job_file = race_job.write_job(race=race, confirm={"top": 2}, baseline="p/step-1")
    scores = run(job_file).scores
    models = scores["confirmation"]["models"]
    assert models.keys() == {"p/step-1", "p/step-3", "p/step-4"}
    assert all(model["complete"] for model in models.values())
    seeds = [seed for event in race_job.read_events("generate") for seed in event["seeds"]]
    assert len(set(seeds)) == 2 * 160
    assert (
        len(race_job.read_events("generator_start"))
        == len(race_job.read_events("judge_start"))
        == 1
    )
    resumed = run(job_file).scores
    assert resumed["work"]["generated"] == 0 and resumed["confirmation"] == scores["confirmation"]


def test_confirm_excludes_selecting_prompts_and_uses_its_own_judge(job, run):
    write_suite(job.directory / "larger.jsonl", prompts=10)
    write_suite(job.directory / "rest.jsonl", prompts=4, first_index=6)
    judge = {"backend": "tests.support.fakes:FakeJudge", "options": {"noise": 0.4}}
    scores = run(job.write_job(confirm={"top": 1, "suite": "larger.jsonl", "judge": judge})).scores
    [(name, model)] = scores["confirmation"]["models"].items()
    assert name == "p/step-2" and scores["work"]["generated"] == 24 + 8
    assert get_type_scores(model) == job.get_expected_scores(0.9, noise=0.4, suite="rest.jsonl")


def test_confirm_replaces_finalist_whose_checkpoint_is_deleted(create_job, run):
    job = create_job(skills=(0.1, 0.5, 1), prompts=20)
    run(job.write_job(ocr=None))
    job.get_checkpoint(3).unlink()
    scores = run(job.write_job(confirm={"top": 1}, ocr=None)).scores
    assert list(scores["confirmation"]["models"]) == ["p/step-2"] and scores["complete"]
    assert scores["winner"]["model"] == "p/step-3" and "p/step-3" in scores["headline"][0]


def test_confirm_ignores_checkpoint_with_invalid_name_written_during_the_run(job):
    job.entry["step_pattern"] = r"step-(\d+)"
    engine = EvalEngine(*load_job(job.write_job(confirm={"top": 1}, ocr=None)))
    job.get_checkpoint("best").write_text("0.9")
    assert list(run_engine(engine).results.scores["confirmation"]["models"]) == ["p/step-2"]


def test_confirm_follows_new_best_and_survives_rotation(create_job, run):
    job = create_job(skills=(0.1, 0.5), prompts=20)
    job_file = job.write_job(confirm={"top": 1}, ocr=None)
    assert list(run(job_file).scores["confirmation"]["models"]) == ["p/step-2"]
    job.get_checkpoint(3).write_text("1")
    confirmation = run(job_file).scores["confirmation"]
    assert list(confirmation["models"]) == ["p/step-3"]
    job.get_checkpoint(3).unlink()
    assert run(job_file).scores["confirmation"]["ranking"] == confirmation["ranking"]


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"confirm": {"top": 1, "suite": "suite.jsonl"}}, {}),
        ({"confirm": {"top": 1}}, {"only": "judge"}),
        ({"race": {}}, {"watch": True}),
        ({"keep_images": False}, {"only": "generate"}),
        ({"judge": None}, {}),
        ({"baseline": "p/step-9"}, {}),
        ({"baseline": "q/step-1"}, {"watch": True}),
        ({"baseline": "p/stpe-1"}, {"watch": True}),
    ],
)
def test_invalid_job_is_rejected_before_any_write(job, changes, options):
    with pytest.raises(InputError):
        tiif_ray.evaluate(job.write_job(**changes), **options)
    assert not job.out.exists()


def test_trackers_receive_model_while_others_still_run(create_job, monkeypatch):
    job, calls = create_job(skills=(0.2, 0.5, 0.9), prompts=20), []
    monkeypatch.setattr("tiif_ray.engine.core.TICK_INTERVAL_S", 0)
    monkeypatch.setattr("tiif_ray.engine.core.WRITE_INTERVAL_S", 0)

    def record_call(_trackers, results, model):
        assert results.read_item_results(model)["answers"].null_count == 0
        calls.append((model.step, job.count_generated()))

    monkeypatch.setattr(Trackers, "log", record_call)
    tiif_ray.evaluate(job.write_job(track={"tensorboard": "board"}, ocr=None))
    assert [step for step, _ in calls] == [1, 2, 3] and calls[0][1] < 120
