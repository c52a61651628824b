import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiif_ray import errors
from tiif_ray.engine.failure_policy import (
    MAX_ATTEMPTS,
    Action,
    FailureCounts,
    FailurePolicy,
    Operation,
    WorkerTimeoutError,
)

ERROR_TYPES = [Exception, WorkerTimeoutError] + [
    value for value in vars(errors).values() if isinstance(value, type)
]
counts = st.builds(
    FailureCounts,
    item_count=st.integers(1, 3),
    attempt_count=st.integers(1, 4),
    is_isolated=st.booleans(),
    stage_failure_count=st.integers(0, 200),
    stage_result_count=st.integers(0, 1),
    pool_score=st.integers(0, 20),
    is_optional_stage=st.booleans(),
)


@pytest.mark.parametrize(
    ("operation", "error_type", "fields", "expected"),
    [
        (Operation.START, errors.InputError, {}, Action.STOP_JOB),
        (Operation.START, Exception, {"pool_score": 8}, Action.RESTART_WORKER),
        (Operation.SERVE, errors.WorkerError, {"pool_score": 12}, Action.STOP_JOB),
        (
            Operation.SERVE,
            Exception,
            {"pool_score": 12, "is_optional_stage": True},
            Action.DISABLE_STAGE,
        ),
        (Operation.HASH, Exception, {}, Action.FAIL_TASK),
        (Operation.GENERATE, errors.ModelError, {"item_count": 4}, Action.FAIL_TASK),
        (Operation.GENERATE, Exception, {"item_count": 4}, Action.SPLIT),
        (Operation.GENERATE, errors.WorkerError, {"item_count": 4}, Action.RETRY),
        (Operation.GENERATE, errors.WorkerError, {"attempt_count": 2}, Action.ISOLATE),
        (Operation.EVALUATE, errors.CorruptImageError, {}, Action.REGENERATE),
        (Operation.EVALUATE, errors.ItemRejectedError, {}, Action.REJECT_ITEM),
        (Operation.EVALUATE, errors.FatalError, {}, Action.STOP_JOB),
        (Operation.EVALUATE, errors.FatalError, {"stage_result_count": 1}, Action.DISABLE_STAGE),
    ],
)
def test_get_action_matches_table(operation, error_type, fields, expected):
    assert FailurePolicy.get_action(operation, error_type, FailureCounts(**fields)) is expected


@given(st.sampled_from(list(Operation)), st.sampled_from(ERROR_TYPES), counts)
def test_get_action_stops_retrying_single_item(operation, error_type, counts):
    action = FailurePolicy.get_action(operation, error_type, counts)
    if counts.attempt_count >= MAX_ATTEMPTS and counts.item_count == 1 and counts.is_isolated:
        assert operation is Operation.HASH or action not in (
            Action.RETRY,
            Action.SPLIT,
            Action.ISOLATE,
            Action.REGENERATE,
        )


@given(st.sampled_from([t for t in ERROR_TYPES if issubclass(t, errors.ItemError)]), counts)
def test_get_action_confines_item_error_to_its_item(error_type, counts):
    for operation in (Operation.GENERATE, Operation.EVALUATE):
        action = FailurePolicy.get_action(operation, error_type, counts)
        assert action in (Action.SPLIT, Action.REGENERATE, Action.REJECT_ITEM, Action.FAIL_ITEM)
