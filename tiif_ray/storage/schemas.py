"""The Parquet schema of each table, and the mapping from typed records to rows.

Table and column names are part of the storage format. Every column is assigned by name here, so
renaming a field of a record cannot change what is stored.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, assert_never

import pyarrow as pa

from tiif_ray.records import EvaluationResult, JudgeResult, OcrResult, ScorerResult

NO_STAGE = ""
"""The stage key of a failure that occurred during generation."""


def _build_schema(**columns: pa.DataType) -> pa.Schema:
    return pa.schema({**columns, "time": pa.int64(), "writer": pa.string()})


_STRING, _INTEGER = pa.string(), pa.int64()
_RESULT_KEY = {"image": _STRING, "by": _STRING, "ask": _STRING}

SCHEMAS = {
    "images": _build_schema(
        request=_STRING,
        image=_STRING,
        stored=pa.bool_(),
        refusal=_STRING,
        text=_STRING,
        truncated=pa.list_(_STRING),
        made_with=_STRING,
    ),
    "verdicts": _build_schema(
        **_RESULT_KEY,
        answers=pa.list_(pa.bool_()),
        p_yes=pa.list_(pa.float32()),
        mass=pa.list_(pa.float32()),
        method=_STRING,
        reply=_STRING,
        finish_reason=_STRING,
        served=_STRING,
        input_tokens=_INTEGER,
        cached_tokens=_INTEGER,
        output_tokens=_INTEGER,
    ),
    "readings": _build_schema(**_RESULT_KEY, lines=pa.list_(_STRING)),
    "ratings": _build_schema(**_RESULT_KEY, value=pa.float64()),
    "retractions": _build_schema(image=_STRING),
    "failures": _build_schema(request=_STRING, by=_STRING, message=_STRING),
    "rejections": _build_schema(**_RESULT_KEY, message=_STRING),
    "models": _build_schema(
        view=_STRING,
        name=_STRING,
        key=_STRING,
        info=_STRING,
        judges=pa.list_(_STRING),
        requests=pa.list_(_STRING),
    ),
    "members": _build_schema(view=_STRING, name=_STRING, key=_STRING),
    "weights": _build_schema(stamp=_STRING, content=_STRING),
}


class Row(NamedTuple):
    """One row of `table`, without the `time` and `writer` that `WriteBuffer.append` adds."""

    table: str
    values: dict[str, Any]


def build_table(table: str, rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Raise ValueError for an unknown column, which `Table.from_pylist` would drop silently."""
    schema = SCHEMAS[table]
    if unknown_columns := set().union(*rows) - set(schema.names):
        raise ValueError(f"table {table!r} has no column named {sorted(unknown_columns)}")
    return pa.Table.from_pylist(rows, schema)


def build_image_row(
    request_key: str,
    image_id: str | None,
    *,
    stored: bool,
    refusal: str | None = None,
    text: str | None = None,
    truncated: Sequence[str] = (),
    environment: str | None = None,
) -> Row:
    """`environment` describes the hardware and libraries that generated the image."""
    values = {
        "request": request_key,
        "image": image_id,
        "stored": stored,
        "refusal": refusal,
        "text": text,
        "truncated": truncated,
        "made_with": environment,
    }
    return Row("images", values)


def build_result_row(
    stage_key: str, image_id: str, input_key: str, result: EvaluationResult
) -> Row:
    key = {"image": image_id, "by": stage_key, "ask": input_key}
    match result:
        case JudgeResult():
            values = {
                "answers": result.answers,
                "p_yes": result.p_yes,
                "mass": result.mass,
                "method": result.method,
                "reply": result.reply,
                "finish_reason": result.finish_reason,
                "served": result.served_model_id,
                "input_tokens": result.input_tokens,
                "cached_tokens": result.cached_tokens,
                "output_tokens": result.output_tokens,
            }
            return Row("verdicts", key | values)
        case OcrResult():
            return Row("readings", {**key, "lines": result.lines})
        case ScorerResult():
            return Row("ratings", {**key, "value": result.value})
        case _:
            assert_never(result)


def build_served_model_row(stage_key: str, served_model_id: str) -> Row:
    """Pin the model id that a judge's server reported first. It belongs in group CONTROLS."""
    return Row("verdicts", {"by": stage_key, "served": served_model_id})


def build_failure_row(request_key: str, stage_key: str, message: str) -> Row:
    """`stage_key` is NO_STAGE for a generation failure."""
    return Row("failures", {"request": request_key, "by": stage_key, "message": message})


def build_rejection_row(stage_key: str, image_id: str, input_key: str, message: str) -> Row:
    """A stage rejected this input permanently, so later runs do not send it again."""
    values = {"image": image_id, "by": stage_key, "ask": input_key, "message": message}
    return Row("rejections", values)


def build_retraction_row(image_id: str) -> Row:
    """The image file is no longer stored. Its results remain valid."""
    return Row("retractions", {"image": image_id})


def build_member_row(dataset_key: str, name: str, model_key: str | None) -> Row:
    """The job that writes this row names this model."""
    return Row("members", {"view": dataset_key, "name": name, "key": model_key})


def build_digest_row(metadata_fingerprint: str, content_digest: str) -> Row:
    return Row("weights", {"stamp": metadata_fingerprint, "content": content_digest})
