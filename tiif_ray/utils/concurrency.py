"""Helpers for running blocking work concurrently, from an event loop or without one."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

from tiif_ray.errors import WorkerError


def map_in_threads[T, R](
    function: Callable[[T], R], values: Iterable[T], thread_count: int
) -> Iterator[R]:
    """Like `Executor.map`, but only a few results are computed ahead of their consumer."""
    futures: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(thread_count)
    try:
        for value in values:
            futures.append(pool.submit(function, value))
            if len(futures) > 2 * thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


async def await_future[T](future: Future[T]) -> T:
    try:
        return await asyncio.wrap_future(future)
    except RuntimeError as error:
        if "CUDA error" in str(error):  # The CUDA context stays invalid until the process exits.
            raise WorkerError(str(error)) from error
        raise


async def gather_all[T](awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but let every call finish before raising the first error."""
    results = await asyncio.gather(*awaitables, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return cast(list[T], results)


class SerialExecutor(ThreadPoolExecutor):
    """Runs calls sequentially, off the event loop, for code that is not thread-safe."""

    def __init__(self) -> None:
        super().__init__(1)

    async def run[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return await await_future(self.submit(function, *arguments))

    def close(self) -> None:
        self.shutdown(cancel_futures=True)
