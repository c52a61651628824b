"""What the engine does about a failure: a pure table from (error type, counts) to an action."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import NamedTuple

from tiif_ray.errors import (
    CorruptImageError,
    FatalError,
    InputError,
    ItemError,
    ItemRejectedError,
    ModelError,
    WorkerError,
)

MAX_ATTEMPTS = 3
"""For one item."""
MAX_MODEL_FAILURE_SCORE = 24
"""A model fails at this score. Each generated image resets it to 0."""
MAX_POOL_FAILURE_SCORE = 12
"""A pool is abandoned at this score. Each returned batch resets it to 0."""
MAX_STAGE_FAILURE_COUNT = 100
"""A stage gets a health check after this many consecutive items exhaust their attempts."""


class WorkerTimeoutError(WorkerError):
    """A worker exceeded `resources.timeout`."""


class Operation(Flag):
    START = auto()
    """A worker opens its backend."""
    SERVE = auto()
    """A ready worker stays alive."""
    HASH = auto()
    GENERATE = auto()
    EVALUATE = auto()


class Action(Enum):
    RETRY = auto()
    SPLIT = auto()
    """Retry each item as its own batch."""
    ISOLATE = auto()
    """Retry each item as its worker's only call."""
    REGENERATE = auto()
    """Retract the stored image, and plan the item again."""
    FAIL_ITEM = auto()
    REJECT_ITEM = auto()
    """Fail the item in later runs too."""
    FAIL_TASK = auto()
    CHECK_STAGE = auto()
    """Fail the item, and test the stage on a control image."""
    DISABLE_STAGE = auto()
    RESTART_WORKER = auto()
    STOP_JOB = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class FailureCounts:
    """The state in which a failure occurred. Scores and counts include that failure."""

    item_count: int = 1
    attempt_count: int = 1
    is_isolated: bool = False
    is_health_check: bool = False
    model_score: int = 0
    stage_failure_count: int = 0
    stage_result_count: int = 0
    pool_score: int = 0
    is_optional_stage: bool = False


class _Rule(NamedTuple):
    operations: Operation
    error_types: type[Exception] | tuple[type[Exception], ...]
    action: Action
    condition: Callable[[FailureCounts], bool] = lambda counts: True


_WORKER = Operation.START | Operation.SERVE
_GENERATOR = Operation.HASH | Operation.GENERATE
_BATCH = Operation.GENERATE | Operation.EVALUATE
_EVALUATE = Operation.EVALUATE


def _is_pool_exhausted(counts: FailureCounts) -> bool:
    return counts.pool_score >= MAX_POOL_FAILURE_SCORE


def _is_model_exhausted(counts: FailureCounts) -> bool:
    return counts.model_score >= MAX_MODEL_FAILURE_SCORE


def _is_stage_suspect(counts: FailureCounts) -> bool:
    return counts.stage_failure_count >= MAX_STAGE_FAILURE_COUNT


def _has_attempts_left(counts: FailureCounts) -> bool:
    return counts.attempt_count < MAX_ATTEMPTS


# The first matching rule applies.
_RULES = (
    _Rule(Operation.START, (InputError, FatalError), Action.STOP_JOB),
    _Rule(_WORKER, Exception, Action.RESTART_WORKER, lambda c: not _is_pool_exhausted(c)),
    _Rule(_WORKER, Exception, Action.DISABLE_STAGE, lambda c: c.is_optional_stage),
    _Rule(_WORKER, Exception, Action.STOP_JOB),
    # A judge that runs out of credit overnight must not idle the generators.
    _Rule(_EVALUATE, FatalError, Action.DISABLE_STAGE, lambda c: c.stage_result_count > 0),
    _Rule(_BATCH, FatalError, Action.STOP_JOB),
    _Rule(_GENERATOR, (ModelError, InputError), Action.FAIL_TASK),
    _Rule(_GENERATOR, Exception, Action.FAIL_TASK, _is_model_exhausted),
    _Rule(Operation.HASH, WorkerError, Action.RETRY),
    _Rule(Operation.HASH, Exception, Action.FAIL_TASK),
    # Most crashes are unrelated to the batch, so it is first retried unchanged.
    _Rule(_BATCH, WorkerError, Action.RETRY, lambda c: c.attempt_count == 1),
    _Rule(_BATCH, WorkerError, Action.ISOLATE, lambda c: not c.is_isolated),
    _Rule(_BATCH, Exception, Action.SPLIT, lambda c: c.item_count > 1),
    _Rule(_EVALUATE, CorruptImageError, Action.REGENERATE, _has_attempts_left),
    _Rule(_EVALUATE, ItemRejectedError, Action.REJECT_ITEM),
    _Rule(_BATCH, ItemError, Action.FAIL_ITEM),
    _Rule(_BATCH, Exception, Action.RETRY, _has_attempts_left),
    _Rule(_EVALUATE, Exception, Action.DISABLE_STAGE, lambda c: c.is_health_check),
    _Rule(_EVALUATE, Exception, Action.CHECK_STAGE, _is_stage_suspect),
    _Rule(_BATCH, Exception, Action.FAIL_ITEM),
)


class FailurePolicy:
    @staticmethod
    def get_action(
        operation: Operation, error_type: type[Exception], counts: FailureCounts
    ) -> Action:
        return next(
            rule.action
            for rule in _RULES
            if operation in rule.operations
            and issubclass(error_type, rule.error_types)
            and rule.condition(counts)
        )

    @staticmethod
    def get_model_score(error_type: type[Exception], *, has_images: bool, is_isolated: bool) -> int:
        """Return what a failure adds to its model's score: 0 if it is attributed to its items."""
        if not issubclass(error_type, WorkerError):
            return 0 if has_images or issubclass(error_type, ItemError) else 1
        if has_images:
            return 0 if is_isolated else 4
        return MAX_MODEL_FAILURE_SCORE // 2 if error_type is WorkerTimeoutError else 4

    @staticmethod
    def get_pool_score(operation: Operation, error_type: type[Exception]) -> int:
        """Return what a lost worker adds: a pool gets two timeouts or three errors at START."""
        if operation is Operation.SERVE or error_type is WorkerError:
            return 1
        return MAX_POOL_FAILURE_SCORE // (2 if error_type is WorkerTimeoutError else 3)
