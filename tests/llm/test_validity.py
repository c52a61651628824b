import pyarrow as pa

from tiif_ray.llm.validity import get_valid_verdict_mask

SCHEMA = pa.schema(
    {
        "answers": pa.list_(pa.bool_()),
        "mass": pa.list_(pa.float32()),
        "reply": pa.string(),
        "output_tokens": pa.int64(),
        "finish_reason": pa.string(),
    }
)
TRUNCATED = {"reply": "No, wait\nYes\n" + "and then " * 200, "output_tokens": 384}
CASES = [
    ({}, True),
    ({"mass": [0.99, 0.6]}, True),
    ({"mass": [0.99, 1e-4]}, False),
    ({"mass": [1e-4, 1e-4], "finish_reason": "stop"}, True),
    ({"reply": "no It is blue.\nyes", "output_tokens": 900}, True),
    ({"reply": "<think>Yes</think>\nno\nyes"}, True),
    ({"reply": "<think>\nNo, wait\nYes"}, False),
    (TRUNCATED, False),
    ({**TRUNCATED, "finish_reason": "stop"}, True),
]


def test_valid_verdict_mask_excludes_only_unvalidated_rows_with_invalid_replies():
    rows = [{"answers": [False, True], **row} for row, _ in CASES]
    table = pa.concat_tables([pa.Table.from_pylist(rows, SCHEMA)] * 2)
    expected = [is_valid for _, is_valid in CASES] * 2
    for start in range(len(table) + 1):
        assert get_valid_verdict_mask(table[start:]).to_pylist() == expected[start:]
