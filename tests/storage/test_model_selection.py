"""Which models a run directory ranks after a sequence of jobs."""

import json
import shlex

import pytest

import tiif_ray
from tests.support.run_directories import (
    ITEM_COUNT,
    OTHER_JUDGE,
    get_mean_scores,
    get_ranked_names,
)

ALL_STEPS = ["m/step-1", "m/step-2", "m/step-3"]


@pytest.fixture(params=["with members", "first release"])
def score(request, sweep):
    """`score --json`, on the directory as it is or as the first release would have written it."""

    def read_scores(*arguments, code=0):
        if request.param == "first release":
            sweep.delete_members()
        return sweep.score(*arguments, code=code)

    return read_scores


def test_selection_excludes_rotated_checkpoint_with_old_settings(sweep, score):
    first = sweep.run(entry={"settings": {"boost": 0.5}})
    sweep.get_checkpoint(1).unlink()
    sweep.run()
    assert list(score()["models"]) == ALL_STEPS[1:]

    everything = score("--all")
    assert [name for name, m in everything["models"].items() if m["unranked"]] == ["m/step-1"]
    assert get_ranked_names(everything) == ALL_STEPS[1:]

    first_id = sweep.get_status()["jobs"][-1]["id"]
    assert get_mean_scores(score("--job", first_id)) == get_mean_scores(first)


def test_selection_retains_rotated_checkpoint_with_matching_settings(sweep, score):
    first = sweep.run()
    sweep.get_checkpoint(1).unlink()
    sweep.run(entry={"batch_size": 2})
    assert get_mean_scores(score()) == get_mean_scores(first)


def test_selection_restores_rotated_checkpoint_when_settings_revert(sweep, score):
    first = sweep.run()
    sweep.run(entry={"settings": {"boost": 0.5}})
    sweep.get_checkpoint(1).unlink()
    sweep.run()
    assert get_mean_scores(score()) == get_mean_scores(first)


def test_selection_excludes_rotated_checkpoint_when_shared_file_changes(sweep, score):
    shared_file = sweep.directory / "shared-weights"
    shared_file.write_text("0.5")
    sweep.run(entry={"code": ["./shared-weights"]})
    sweep.get_checkpoint(1).unlink()
    shared_file.write_text("0.6")
    sweep.run(entry={"code": ["./shared-weights"]})
    assert score("--all")["models"]["m/step-1"]["mean"]["score"] is not None
    assert get_ranked_names(score()) == ALL_STEPS[1:]


def test_selection_follows_the_newest_grid(sweep, score):
    sweep.run(entry={"grid": {"boost": [0, 0.2]}})
    sweep.get_checkpoint(1).unlink()
    sweep.run(entry={"grid": {"boost": [0, 0.4]}})
    expected = [f"{name}/boost=0" for name in ALL_STEPS]
    expected += [f"{name}/boost=0.4" for name in ALL_STEPS[1:]]
    assert get_ranked_names(score()) == sorted(expected)


def test_selection_excludes_checkpoints_outside_the_newest_pattern(sweep, score):
    sweep.run()
    sweep.get_checkpoint(2).unlink()
    sweep.run(entry={"checkpoints": "ckpt/step-[23]"})
    assert get_ranked_names(score()) == ALL_STEPS[1:]


def test_selection_lists_renamed_entry_once(sweep, score):
    first = sweep.run()
    sweep.get_checkpoint(1).unlink()
    sweep.run(entry={"name": "sana"})
    expected = {f"sana/{name[2:]}": value for name, value in get_mean_scores(first).items()}
    assert get_mean_scores(score("--all")) == expected

    sweep.run(entry={"name": "sana", "settings": {"boost": 0.1}})
    assert get_ranked_names(score()) == ["sana/step-2", "sana/step-3"]


def test_selection_follows_entry_that_is_renamed_back(sweep, score):
    expected = get_mean_scores(sweep.run())
    sweep.get_checkpoint(1).unlink()
    sweep.run(entry={"name": "sana"})
    sweep.run()
    assert get_mean_scores(score("--all")) == expected

    sweep.run(entry={"settings": {"boost": 0.1}})
    assert get_ranked_names(score()) == ["m/step-2", "m/step-3"]


def test_selection_lists_rotated_checkpoint_once_after_path_becomes_glob(sweep, score):
    sweep.run(entry={"checkpoints": "ckpt/step-1"})
    sweep.run()
    sweep.get_checkpoint(1).unlink()
    sweep.run()
    assert get_ranked_names(score()) == ALL_STEPS


def test_selection_lists_checkpoint_once_when_another_entry_takes_it(sweep, score):
    sweep.run()
    sweep.run(entry={"name": "best", "checkpoints": "ckpt/step-1"})
    assert get_ranked_names(score()) == ["best", *ALL_STEPS[1:]]


def test_selection_keeps_entries_with_same_path_and_other_weights(sweep, score):
    sweep.run(entry={"name": "monday", "checkpoints": "ckpt/step-1"})
    sweep.get_checkpoint(1).write_text("0.7")
    sweep.run(entry={"name": "tuesday", "checkpoints": "ckpt/step-1"})
    assert get_ranked_names(score()) == ["monday", "tuesday"]


def test_selection_keeps_equal_models_of_one_job(sweep, score):
    copy = sweep.entry | {"name": "copy", "checkpoints": "ckpt/step-1"}
    sweep.run(models=[sweep.entry, copy])
    assert get_ranked_names(score()) == ["copy", *ALL_STEPS]


def test_completeness_agrees_across_commands(sweep, score, cli, tmp_path):
    def get_exit_codes():
        commands = [["score"], ["status"], ["report"], ["export", tmp_path / "csv", "--to", "csv"]]
        codes = {cli(name, sweep.out, *arguments).code for name, *arguments in commands}
        return codes | {int(not tiif_ray.load_results(sweep.out).complete)}

    sweep.get_checkpoint(1).write_text("not a checkpoint")
    sweep.run(code=1)
    assert not score(code=1)["complete"] and get_exit_codes() == {1}
    failed, *_ = sweep.get_status(code=1)["models"]
    assert failed["failed"] == ITEM_COUNT and failed["failure"]

    sweep.get_checkpoint(1).unlink()
    sweep.run()
    assert list(score()["models"]) == ALL_STEPS[1:] and get_exit_codes() == {0}
    assert score("--all")["models"]["m/step-1"]["unranked"]


@pytest.mark.parametrize("is_first_release", [False, True])
def test_new_judge_and_scorer_evaluate_rotated_checkpoint(sweep, is_first_release):
    scorers = [{"name": "green", "backend": "tests.support.run_directories:RatingScorer"}]
    expected = sweep.run(judge=OTHER_JUDGE, scorers=scorers, out="fresh")
    sweep.run()
    if is_first_release:
        sweep.delete_members()
    sweep.get_checkpoint(1).unlink()
    scores = sweep.run(entry={"name": "m"}, judge=OTHER_JUDGE, scorers=scorers)
    assert scores["work"]["generated"] == 0 and scores["models"] == expected["models"]


def test_corrected_suite_keeps_rotated_checkpoint(sweep):
    sweep.run()
    suite = sweep.directory / "suite.jsonl"
    first, *others = map(json.loads, suite.read_text().splitlines())
    first["questions"][0] = "Is anything there?"
    suite.write_text("".join(json.dumps(row) + "\n" for row in (first, *others)))
    expected = sweep.run(out="fresh")
    sweep.get_checkpoint(1).unlink()
    scores = sweep.run()
    assert scores["work"]["generated"] == 0 and scores["models"] == expected["models"]


def test_rotated_checkpoint_without_images_leaves_new_judge_complete(sweep):
    sweep.run(keep_images=False)
    sweep.get_checkpoint(1).unlink()
    assert list(sweep.run(judge=OTHER_JUDGE)["models"]) == ALL_STEPS[1:]


def test_new_scorer_leaves_earlier_entry_ranked_and_run_complete(sweep):
    sweep.run(entry={"name": "old", "settings": {"boost": 0.2}, "checkpoints": "ckpt/step-2"})
    scorers = [{"name": "green", "backend": "tests.support.run_directories:RatingScorer"}]
    scores = sweep.run(scorers=scorers)
    assert scores["complete"] and get_ranked_names(scores) == [*ALL_STEPS, "old"]
    assert sweep.get_status()["complete"]


def test_hint_command_selects_earlier_seed(sweep, cli):
    first = sweep.run()
    [other] = sweep.run(seed=1)["others"]
    assert other["command"] in cli("score", sweep.out).out
    scores = sweep.read_json(*shlex.split(other["command"])[1:])
    assert scores["models"] == first["models"]
    assert cli("agree", sweep.out, sweep.out).code == 2


def test_job_option_rejects_unknown_id(sweep, cli):
    sweep.run()
    outcome = cli("score", sweep.out, "--job", "no-such-job")
    assert outcome.code == 2 and sweep.get_status()["id"] in outcome.err


def test_confirmation_is_read_back_with_only_its_models(sweep):
    scores = sweep.run(confirm={"top": 2})
    best = sorted(row["model"] for row in scores["ranking"][:2])
    assert sorted(sweep.score()["confirmation"]["models"]) == best
    assert len(sweep.get_status()["models"]) == 3 + 2
    assert len(sweep.run(confirm={"top": 1})["confirmation"]["models"]) == 1


def test_confirmation_with_missing_results_is_incomplete(sweep):
    sweep.run()
    segments = set(sweep.out.glob("records/*/verdicts-*"))
    sweep.run(confirm={"top": 1})
    for path in set(sweep.out.glob("records/*/verdicts-*")) - segments:
        path.unlink()
    scores = sweep.score(code=1)
    assert all(model["complete"] for model in scores["models"].values())
    assert not scores["confirmation"]["complete"] and not sweep.get_status(code=1)["complete"]
