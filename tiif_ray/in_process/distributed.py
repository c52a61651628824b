"""Share image generation among the ranks of `torch.distributed`.

Rank 0 runs the engine. For each batch it sends the prompts to all ranks, and gathers their images.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from tiif_ray.executor.protocol import SerializedError
from tiif_ray.records import Picture

GenerateFunction = Callable[[Sequence[str], Sequence[int]], Sequence[Picture | Exception]]

_TIMEOUT = timedelta(hours=24)  # Other ranks wait while rank 0 loads the judge and runs it.


class RankGroup:
    def __init__(self, distributed: Any, group: Any, generate: GenerateFunction) -> None:
        self._distributed, self._group, self._generate = distributed, group, generate
        self.rank: int = distributed.get_rank()
        self.size: int = distributed.get_world_size()

    def run[T](self, evaluate: Callable[[GenerateFunction], T]) -> T:
        """Call `evaluate` on rank 0, and return its result or raise its error on every rank."""
        if self.rank != 0:
            while (message := self._broadcast_message())[0] == "generate":
                self._generate_shard(*message[1:])
            if message[0] == "error":
                raise message[1].error_type(message[1].message)
            return message[1]
        try:
            result = evaluate(self._generate_on_all_ranks)
        except BaseException as error:
            self._broadcast_message("error", SerializedError.from_exception(error))
            raise
        self._broadcast_message("result", result)
        return result

    def _generate_on_all_ranks(
        self, prompts: Sequence[str], seeds: Sequence[int]
    ) -> list[Picture | Exception]:
        self._broadcast_message("generate", prompts, seeds)
        shards = self._generate_shard(prompts, seeds)
        for shard in shards:
            if isinstance(shard, SerializedError):
                raise shard.error_type(shard.message)
        return [shards[index % self.size][index // self.size] for index in range(len(prompts))]

    def _generate_shard(self, prompts: Sequence[str], seeds: Sequence[int]) -> list[Any]:
        """Returns every rank's shard on rank 0."""
        # A sharded model (FSDP) deadlocks unless every rank runs every forward pass.
        rows = slice(self.rank, None, self.size) if self.rank < len(prompts) else slice(1)
        shard: Any
        try:
            shard = self._generate(prompts[rows], seeds[rows])
        except Exception as error:
            shard = SerializedError.from_exception(error)
        shards = [None] * self.size
        self._distributed.gather_object(shard, None if self.rank else shards, 0, self._group)
        return shards

    def _broadcast_message(self, *message: Any) -> tuple[Any, ...]:
        buffer = [message]
        self._distributed.broadcast_object_list(buffer, 0, self._group)
        return buffer[0]


@contextlib.contextmanager
def open_rank_group(generate: GenerateFunction) -> Iterator[RankGroup | None]:
    """Yields None unless this process is one of several ranks."""
    distributed = sys.modules.get("torch.distributed")
    is_initialized = distributed and distributed.is_available() and distributed.is_initialized()
    if not distributed or not is_initialized or distributed.get_world_size() == 1:
        yield None
        return
    # A separate CPU group leaves the trainer's group, its timeout and its GPU memory unchanged.
    group = distributed.new_group(backend="gloo", timeout=_TIMEOUT)
    try:
        yield RankGroup(distributed, group, generate)
    finally:
        distributed.destroy_process_group(group)
