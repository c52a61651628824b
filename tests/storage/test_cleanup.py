import errno
import io
import itertools
import json
import os
import shutil
import socket
import time
from dataclasses import replace

import pytest

import tiif_ray
from tests.support.run_directories import ITEM_COUNT, OTHER_JUDGE, get_ranked_names
from tests.support.s3 import start_s3_server
from tiif_ray.errors import FatalError
from tiif_ray.storage import cleanup
from tiif_ray.storage.filesystem import Storage
from tiif_ray.storage.job_record import JobStatus
from tiif_ray.storage.run_directory import RunDirectory, get_status_path

REMOVE = ("remove", "--models", "m/step-2")
PRUNE = ("prune", "--keep-images", "best:1")


def get_image_ids(sweep, *models):
    return set(tiif_ray.load_results(sweep.out).images_table(*models)["image"].to_pylist())


def get_models(scores):
    """Without `length_gap`, whose adjusted p-value depends on the number of models."""
    return {name: model | {"length_gap": None} for name, model in scores["models"].items()}


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and "cache" not in path.parts]
    return {path: path.read_bytes() for path in paths}


def test_prune_keeps_scores_and_images_of_best_model(sweep, cli):
    scores, best_images = sweep.run(), get_image_ids(sweep, "m/step-1")
    # The fake generator gives different checkpoints some identical images.
    assert best_images & get_image_ids(sweep, "m/step-3") and sweep.list_images() > best_images
    control_images = sweep.list_images() - get_image_ids(sweep)
    assert cli(*PRUNE, sweep.out, "--yes").code == 0
    assert sweep.list_images() == best_images | control_images
    assert sweep.score() | {"work": scores["work"]} == scores
    assert sweep.run()["work"]["generated"] == 0
    assert cli("report", sweep.out).code == 0
    assert sweep.run(judge=OTHER_JUDGE)["complete"]


def test_prune_keeps_images_that_await_a_judge(sweep, cli):
    sweep.run("--only", "generate")
    assert cli("prune", sweep.out, "--keep-images", "none", "--yes").code == 0
    assert sweep.run()["work"]["generated"] == 0


def test_commands_that_need_a_ranking_reject_job_without_judge(sweep, cli):
    scorers = [{"name": "green", "backend": "tests.support.run_directories:RatingScorer"}]
    sweep.run(judge=None, scorers=scorers)
    assert [model["judged"] for model in sweep.get_status()["models"]] == [ITEM_COUNT] * 3
    assert cli(*PRUNE, sweep.out, "--yes").code == 2
    assert cli("compare", sweep.out, "m/step-1", "m/step-2", "--fail-if-worse").code == 2


def test_remove_deletes_only_the_matching_model(sweep, cli):
    models = get_models(sweep.run())
    kept_images = get_image_ids(sweep, "m/step-1", "m/step-3")
    deleted_images = get_image_ids(sweep, "m/step-2") - kept_images
    images = sweep.list_images()
    assert cli(*REMOVE, sweep.out, "--yes").code == 0
    assert deleted_images and sweep.list_images() == images - deleted_images
    del models["m/step-2"]
    assert get_models(sweep.score("--all")) == models
    assert get_models(json.loads((sweep.out / "scores.json").read_text())) == models
    assert sweep.run()["work"]["generated"] == ITEM_COUNT


def test_remove_keeps_records_shared_with_another_name(sweep, cli):
    copy = sweep.entry | {"name": "copy", "checkpoints": "ckpt/step-2"}
    expected = get_models(sweep.run(models=[sweep.entry, copy]))["copy"]
    images = sweep.list_images()
    assert cli(*REMOVE, sweep.out, "--yes").code == 0
    assert get_models(sweep.score())["copy"] == expected and sweep.list_images() == images


def test_remove_does_not_restore_previous_name(sweep, cli):
    sweep.run()
    sweep.run(entry={"name": "sana"})
    assert cli("remove", sweep.out, "--models", "sana/step-[12]", "--yes").code == 0
    assert list(get_models(sweep.score("--all"))) == ["sana/step-3"]


def test_remove_keeps_other_imported_models(sweep, cli, tmp_path):
    sweep.run(out="source")
    cli("export", tmp_path / "source", tmp_path / "export", "--to", "official")
    [root] = {path.parents[3] for path in (tmp_path / "export").rglob("0.png")}
    names = sorted(path.name for path in (root / "text").iterdir())
    entries = [{"name": name, "images": str(root)} for name in names]
    models = get_models(sweep.run(models=entries))
    kept_images, images = get_image_ids(sweep, names[0], names[2]), sweep.list_images()
    assert cli("remove", sweep.out, "--models", names[1], "--yes").code == 0
    assert kept_images <= sweep.list_images() < images
    assert get_models(sweep.score()) == {name: models[name] for name in (names[0], names[2])}


@pytest.mark.parametrize("command", [REMOVE, PRUNE])
@pytest.mark.parametrize("answer", ["n\n", "", "y\n"])
def test_cleanup_deletes_only_after_confirmation(sweep, cli, monkeypatch, command, answer):
    sweep.run()
    files = read_files(sweep.out)
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    outcome = cli(*command, sweep.out)
    assert (outcome.code == 0) == (read_files(sweep.out) != files) == (answer == "y\n")


@pytest.mark.parametrize(
    "arguments", [("remove", "--models", "m/step-9"), ("prune", "--keep-images", "best")]
)
def test_cleanup_rejects_invalid_selection(sweep, cli, arguments):
    sweep.run()
    assert cli(*arguments, sweep.out, "--yes").code == 2


@pytest.mark.parametrize("command", [REMOVE, PRUNE])
def test_cleanup_rejects_live_job(sweep, cli, command):
    sweep.run()
    directory = RunDirectory(str(sweep.out))
    status = JobStatus(state="running", update_time=time.time(), host="another-node", pid=1)
    path = get_status_path(directory.list_jobs()[0].id)
    directory.write_json(path, status.to_json())
    files = read_files(sweep.out)
    assert cli(*command, sweep.out, "--yes").code == 1 and read_files(sweep.out) == files
    directory.write_json(path, replace(status, update_time=time.time() - 200).to_json())
    assert cli(*command, sweep.out, "--yes").code == 0


def test_cleanup_rejects_plan_made_before_another_job(sweep):
    sweep.run()
    plan = cleanup.plan_pruning(str(sweep.out), 0)
    sweep.run()
    with pytest.raises(FatalError):
        cleanup.execute_cleanup(plan)


def test_job_rejects_live_cleanup(sweep, cli):
    sweep.run()
    host = socket.gethostname()
    status = JobStatus(state="running", update_time=time.time(), host=host, pid=os.getpid())
    RunDirectory(str(sweep.out)).write_json("cleanup/1.json", status.to_json())
    assert cli("run", sweep.directory / "job.yaml").code == 1


def test_job_rejects_cleanup_that_ran_after_planning(sweep, cli):
    sweep.run()
    directory = RunDirectory.open(str(sweep.out), may_be_new=True)
    cli(*REMOVE, sweep.out, "--yes")
    with pytest.raises(FatalError):
        directory.create()


def test_prune_frees_space_on_full_disk(sweep, cli, monkeypatch):
    sweep.run()
    image_count, write = len(sweep.list_images()), Storage.write
    usage = shutil.disk_usage(sweep.out)

    def is_full():
        return len(sweep.list_images()) > image_count - 2

    def write_unless_full(*arguments, **options):
        if is_full():
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*arguments, **options)

    monkeypatch.setattr(Storage, "write", write_unless_full)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=(not is_full()) << 30))
    assert cli("prune", sweep.out, "--keep-images", "none", "--yes").code == 0
    assert not get_image_ids(sweep) & sweep.list_images()


@pytest.mark.slow
def test_cleanup_works_on_s3(sweep, cli):
    with start_s3_server() as bucket:
        sweep.out = f"{bucket}/night"
        models = get_models(sweep.run())
        storage = RunDirectory(sweep.out).storage
        image_counts = [len(storage.list_files("images"))]
        for command in (REMOVE, PRUNE):
            assert cli(*command, sweep.out, "--yes").code == 0
            image_counts.append(len(storage.list_files("images")))
        del models["m/step-2"]
        assert image_counts[0] > image_counts[1] > image_counts[2]
        assert get_models(sweep.score()) == models


class Killed(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    "plan_cleanup",
    [lambda path: cleanup.plan_removal(path, ["m/step-2"]), lambda p: cleanup.plan_pruning(p, 1)],
    ids=["remove", "prune"],
)
def test_cleanup_resumes_after_kill_at_any_step(sweep, monkeypatch, tmp_path, plan_cleanup):
    def get_state(path):
        results = tiif_ray.load_results(path, include_unranked=True)
        images = sorted(file.name for file in path.glob("images/*/*"))
        return get_models(results.scores), images, len(list(path.glob("records/*/*")))

    best_model = get_models(sweep.run())["m/step-1"]
    reference = shutil.copytree(sweep.out, tmp_path / "reference")
    cleanup.execute_cleanup(plan_cleanup(str(reference)))
    expected = get_state(reference)
    assert get_ranked_names(tiif_ray.load_results(reference).scores)

    for step_count in itertools.count():
        copy = shutil.copytree(sweep.out, tmp_path / f"copy-{step_count}")
        plan, steps = plan_cleanup(str(copy)), itertools.count()

        def make_killable(operation, steps=steps, step_count=step_count):
            def run_operation(*arguments, **options):
                if next(steps) >= step_count:
                    raise Killed
                return operation(*arguments, **options)

            return run_operation

        with monkeypatch.context() as patch:
            patch.setattr(Storage, "write", make_killable(Storage.write))
            patch.setattr(Storage, "delete", make_killable(Storage.delete))
            patch.setattr(os, "getpid", lambda: 2**22 + 1)  # Above Linux's limit: a dead process.
            try:
                cleanup.execute_cleanup(plan)
                break
            except Killed:
                pass
        assert get_state(copy)[0]["m/step-1"] == best_model
        cleanup.execute_cleanup(plan_cleanup(str(copy)))
        assert get_state(copy)[:2] == expected[:2]
    assert step_count > 5
