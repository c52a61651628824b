"""Identify stored verdicts that come from an invalid reply, so that they are judged again."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tiif_ray.llm.answer_parser import REASONING_TAG, parse_answers
from tiif_ray.records import DEFAULT_MIN_MASS


def get_reply_token_limit(question_count: int) -> int:
    """Return `max_tokens` under the official protocol. Published replies average 14 a question."""
    return 128 * (question_count + 1)


def get_valid_verdict_mask(verdicts: pa.Table) -> pa.BooleanArray:
    """Return, for each row of the `verdicts` table, whether it may be reused.

    A row with a `finish_reason` was validated before it was stored. Any other row is invalid if
    one of its questions has low mass, or if its reply was truncated or misparsed.
    """
    is_validated = verdicts["finish_reason"].is_valid().to_numpy()
    is_invalid = np.zeros(len(verdicts), bool)
    if not is_validated.all():
        mass = verdicts["mass"].combine_chunks()
        has_low_mass = pc.less_equal(mass.flatten(), DEFAULT_MIN_MASS)
        is_invalid[pc.list_parent_indices(mass).filter(has_low_mass).to_numpy()] = True
        rows = np.flatnonzero(verdicts["reply"].is_valid().to_numpy() & ~is_validated)
        replies = verdicts.select(["reply", "answers", "output_tokens"]).take(rows).to_pylist()
        is_invalid[rows] |= np.array([_is_invalid_reply(**reply) for reply in replies], bool)
    return pa.array(is_validated | ~is_invalid)


def _is_invalid_reply(reply: str, answers: list[bool], output_tokens: int | None) -> bool:
    if REASONING_TAG.search(reply):
        return parse_answers(reply) != answers
    # `output_tokens` is summed over attempts, so the reply itself must be long enough too.
    return min(output_tokens or 0, len(reply)) >= get_reply_token_limit(len(answers))
