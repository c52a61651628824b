import threading
from dataclasses import replace

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiif_ray.errors import CorruptImageError
from tiif_ray.records import EncodedImage
from tiif_ray.storage.cache_keys import StageInfo
from tiif_ray.storage.record_index import NONE, resolve_records
from tiif_ray.storage.run_directory import RunDirectory
from tiif_ray.storage.schemas import SCHEMAS, build_table
from tiif_ray.storage.segments import NO_RECORDS

JUDGE = StageInfo("verdicts", "judge", "j", "a judge")
request_keys, image_ids, input_keys = (st.sampled_from(letters) for letters in ("abc", "xyz", "pq"))
events = st.one_of(
    st.tuples(
        st.just("images"),
        st.fixed_dictionaries(
            {"request": request_keys, "image": image_ids, "stored": st.booleans()}
        ),
    ),
    st.tuples(
        st.just("images"),
        st.fixed_dictionaries({"request": request_keys, "refusal": st.just("no")}),
    ),
    st.tuples(st.just("retractions"), st.fixed_dictionaries({"image": image_ids})),
    st.tuples(
        st.just("verdicts"),
        st.fixed_dictionaries(
            {
                "image": image_ids,
                "ask": input_keys,
                "by": st.sampled_from("jk"),
                "served": st.sampled_from(["v1", "v2"]),
            }
        ),
    ),
)


@given(
    st.lists(events, max_size=14),
    st.lists(st.tuples(st.none() | request_keys, input_keys), min_size=1),
    st.booleans(),
)
def test_resolve_records_selects_earliest_usable_image_and_verdict(history, items, require_stored):
    rows = {table: [] for table in SCHEMAS}
    for time, (table, row) in enumerate(history, 1):
        rows[table].append({**row, "time": time})
    records = {table: build_table(table, rows[table]) for table in SCHEMAS}

    def find_verdict(image_id, input_key):
        expected = {"image": image_id, "ask": input_key, "by": "j", "served": "v1"}
        matches = (i for i, row in enumerate(rows["verdicts"]) if expected.items() <= row.items())
        return next(matches, NONE)

    def find_expected_rows(request_key, input_key):
        usable, stored = [], []
        for index, row in enumerate(rows["images"]):
            image_id = row.get("image")
            verdict = find_verdict(image_id, input_key)
            is_retracted = any(
                r["image"] == image_id and r["time"] > row["time"] for r in rows["retractions"]
            )
            is_usable = "refusal" in row or (row["stored"] and not is_retracted) or verdict != NONE
            if row["request"] == request_key and is_usable:
                usable.append((index, verdict))
                stored += [(index, verdict)] * row.get("stored", True)
        is_stored_preferred = require_stored or (stored and stored[0][1] != NONE)
        return next(iter(stored if is_stored_preferred else usable), (NONE, NONE))

    requested, inputs = (pa.array(column, pa.string()) for column in zip(*items, strict=True))
    resolved = resolve_records(
        records, requested, JUDGE, inputs, "v1", require_stored=require_stored
    )
    expected = [find_expected_rows(*item) for item in items]
    assert list(zip(resolved.image_rows, resolved.result_rows, strict=True)) == expected


def test_resolve_records_marks_only_the_rejected_input():
    image = {"request": "a", "image": "x", "stored": True, "time": 1}
    rejection = {"image": "x", "by": "j", "ask": "p"}
    records = NO_RECORDS | {
        "images": build_table("images", [image]),
        "rejections": build_table("rejections", [rejection]),
    }
    resolved = resolve_records(records, pa.array(["a", "a"]), JUDGE, pa.array(["p", "q"]))
    assert resolved.rejected_mask.tolist() == [True, False]


def test_resolve_records_ignores_low_mass_verdict_only_for_new_jobs():
    verdict = {"image": "x", "by": "j", "ask": "p", "answers": [False], "mass": [1e-4]}
    records = NO_RECORDS | {
        "images": build_table("images", [{"request": "a", "image": "x", "stored": True}]),
        "verdicts": build_table("verdicts", [verdict]),
    }
    for stage, expected in ((JUDGE, NONE), (replace(JUDGE, validates_replies=False), 0)):
        assert (
            resolve_records(records, pa.array(["a"]), stage, pa.array(["p"])).result_rows
            == expected
        )


def test_segment_store_reads_all_rows_during_concurrent_compaction(tmp_path):
    last_times = {"a": 0, "b": 0}

    def append_rows(writer):
        segments = RunDirectory(str(tmp_path)).segments
        for time in range(1, 60):
            segments.append("m", "retractions", [{"image": "x", "time": time, "writer": writer}])
            last_times[writer] = time
            if time % 3 == 0:
                segments.compact_group("m")

    writers = [threading.Thread(target=append_rows, args=(name,)) for name in last_times]
    for thread in writers:
        thread.start()
    segments = RunDirectory(str(tmp_path)).segments
    while any(thread.is_alive() for thread in writers):
        expected = {
            (writer, time) for writer, last in last_times.items() for time in range(1, last + 1)
        }
        rows = segments.read("m")["retractions"].to_pylist()
        assert expected <= {(row["writer"], row["time"]) for row in rows}
    segments.compact_group("m")
    assert len(segments.read("m")["retractions"]) == 2 * 59
    assert len(list((tmp_path / "records/m").iterdir())) == 1


def test_segment_store_ignores_temporary_file(tmp_path):
    (tmp_path / "records/m").mkdir(parents=True)
    (tmp_path / "records/m/.0123abcd").write_bytes(b"PAR1 half")
    assert RunDirectory(str(tmp_path)).segments.read("m") == NO_RECORDS


def test_run_directory_rejects_image_id_with_path(tmp_path):
    with pytest.raises(CorruptImageError):
        RunDirectory(str(tmp_path)).read_image("../../secret.png")


def test_image_locations_are_the_stored_files_or_null(tmp_path):
    run_directory = RunDirectory(str(tmp_path / "é"))
    run_directory.put_image(EncodedImage("ab12.png", b"pixels"))
    image_ids = pa.array(["ab12.png", None, "../../secret.png", "ab12.png\n"])
    [image_file] = tmp_path.rglob("*.png")
    assert run_directory.get_image_locations(image_ids).to_pylist() == [
        str(image_file),
        *[None] * 3,
    ]


def test_readers_reject_newer_format(tmp_path, cli):
    (tmp_path / "tiif-ray.json").write_text('{"format": 99}')
    for command in ("score", "status", "report"):
        outcome = cli(command, tmp_path)
        assert outcome.code == 2 and "format 99" in outcome.err
