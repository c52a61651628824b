import shutil

import pytest

from tests.support.run_directories import ITEM_COUNT, OTHER_JUDGE
from tiif_ray.storage.filesystem import Storage
from tiif_ray.storage.segments import CATALOG, CONTROLS, SegmentStore


def test_cache_avoids_reading_records_of_finished_models(sweep, monkeypatch):
    expected = sweep.run()["models"]
    groups, read = set(), SegmentStore.read
    monkeypatch.setattr(SegmentStore, "read", lambda self, g: groups.add(g) or read(self, g))
    assert sweep.score()["models"] == expected and sweep.get_status()["complete"]
    assert groups == {CATALOG, CONTROLS}


@pytest.mark.parametrize("change", ["delete", "overwrite"])
def test_cache_is_invalidated_by_changed_segment(sweep, change):
    expected = sweep.run()["models"]
    for path in max(sweep.out.glob("records/" + "?" * 32)).glob("verdicts-*"):
        path.unlink() if change == "delete" else path.write_bytes(path.read_bytes()[::-1])
    missing = [model["missing"]["verdicts"] for model in sweep.score(code=1)["models"].values()]
    assert sorted(missing) == [0, 0, ITEM_COUNT]
    assert sweep.get_status(code=1)["state"] == "incomplete"
    assert sweep.run()["models"] == expected


def test_cache_equals_recomputation_for_each_judge(sweep):
    first = sweep.run()["models"]
    first_id = sweep.get_status()["id"]
    second = sweep.run(judge=OTHER_JUDGE)["models"]
    assert first != second and sweep.score("--job", first_id)["models"] == first
    shutil.rmtree(sweep.out / "cache")
    assert sweep.score()["models"] == second


def test_cache_ignores_truncated_file(sweep):
    expected = sweep.run()["models"]
    for path in (sweep.out / "cache").iterdir():
        path.write_bytes(path.read_bytes()[:-5])
    assert sweep.score()["models"] == expected


def test_readers_work_in_read_only_directory(sweep, monkeypatch):
    expected = sweep.run()["models"]
    shutil.rmtree(sweep.out / "cache")

    def reject_write(*arguments, **options):  # chmod has no effect on root.
        raise PermissionError

    monkeypatch.setattr(Storage, "write", reject_write)
    assert sweep.score()["models"] == expected and sweep.get_status()["complete"]
