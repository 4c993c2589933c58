"""The cores that a process was given, and work that is spread over them.

Threads do the work. It is in torch, OpenCV, Pillow or libsodium, which release the interpreter's lock.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def cores() -> int:
    """OMP_NUM_THREADS if it is set, or else what the process's affinity and its container's quota allow."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    from joblib import cpu_count

    return int(cpu_count())


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item], *, most: int) -> Iterator[Result]:
    """`map`, on a thread a core and at `most` so many. The caller's thread reads `items`, only just ahead."""
    if most <= 1 or (workers := min(most, cores())) == 1:
        yield from map(work, items)
        return
    with _torch_threads(cores() // workers), ThreadPoolExecutor(workers) as pool:
        ahead = deque[Future[Result]]()
        for item in items:
            ahead.append(pool.submit(work, item))
            if len(ahead) > 2 * workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    """A thread that starts inside runs torch's operations on so many."""
    if not (torch := sys.modules.get("torch")):
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
