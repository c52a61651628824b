"""A stage: one judge, OCR engine or scorer, shared by every suite that uses it."""

from dataclasses import dataclass
from enum import Enum, auto

from tiif_ray.backends import EvaluatorSpec
from tiif_ray.scheduler.pools import EvaluatorPool
from tiif_ray.storage.cache_keys import StageInfo


class StageState(Enum):
    CHECKING = auto()
    """Its workers evaluate only control images."""
    READY = auto()
    DISABLED = auto()
    """The job continues without it. Its items stay missing, for the next run."""


@dataclass(eq=False)
class Stage:
    info: StageInfo
    spec: EvaluatorSpec
    state: StageState = StageState.CHECKING
    served_model_id: str | None = None
    """The model id that a judge's server reported first. Verdicts under another never count."""
    pool: EvaluatorPool | None = None
    """Created when the stage first has work."""

    @property
    def is_judge(self) -> bool:
        return self.info.table == "verdicts"

    def set_state(self, state: StageState) -> None:
        if self.state is not StageState.DISABLED:
            self.state = state
        if self.pool:
            self.pool.is_checking = self.state is StageState.CHECKING
