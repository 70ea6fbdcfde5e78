"""Building the next batches while the current step runs."""

import os
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_MOST_WORKERS = 4


def prefetched(
    build: Callable[[int], _Item], steps: range
) -> Generator[tuple[_Item, float], None, None]:
    """`build(step)` for each step, with the seconds spent waiting for it.

    Only a few are ever ahead. Half the cores are left to the steps themselves.
    """
    workers = min(max((os.cpu_count() or 1) // 2, 1), _MOST_WORKERS)
    pool = ThreadPoolExecutor(workers, thread_name_prefix="tpugraphs-plans")
    ahead: deque[Future[_Item]] = deque()
    try:
        for step in steps:
            while len(ahead) < min(workers + 2, steps.stop - step):
                ahead.append(pool.submit(build, step + len(ahead)))
            started = time.perf_counter()
            item = ahead.popleft().result()
            yield item, time.perf_counter() - started
    finally:
        pool.shutdown(cancel_futures=True)
