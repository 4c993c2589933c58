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
        for item in items:  # `map` would take a StopIteration from `work` for the end of the items
            yield work(item)
        return
    with _pool(workers) as pool:
        ahead = deque[Future[Result]]()
        for item in items:
            try:
                ahead.append(pool.submit(work, item))
            except RuntimeError as error:
                if "interpreter shutdown" not in str(error):
                    raise
                sys.exit()  # the process is ending, which is no error to tell the server
            if len(ahead) > 2 * workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


@contextmanager
def _pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    """Its threads share the cores for torch's operations."""
    torch, share = sys.modules.get("torch"), cores() // workers
    own = torch.get_num_threads() if torch else 0

    def take_share() -> None:
        if torch:
            torch.get_num_threads()  # a thread's first call of torch would undo an earlier setting
            torch.set_num_threads(share)

    try:
        with ThreadPoolExecutor(workers, initializer=take_share) as pool:
            yield pool
    finally:
        if torch:
            torch.set_num_threads(own)  # new threads take the latest setting of any thread
