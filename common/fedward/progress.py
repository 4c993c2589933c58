"""Progress of long work: a bar on a terminal, and otherwise a line in the log now and then."""

import logging
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

LOG_SECONDS = 20
# Shorter work shows no bar.
_QUIET_SECONDS = 0.5

Item = TypeVar("Item")

log = logging.getLogger("fedward")


@dataclass(eq=False)
class Work:
    """It is shown as a share, never as a count, which could be a number of patients."""

    what: str
    share: float = 0.0
    began: float = field(default_factory=time.monotonic)

    def seconds_left(self) -> float | None:
        return (time.monotonic() - self.began) * (1 - self.share) / self.share if self.share else None


# What this process is doing, for its status.
under_way: list[Work] = []


def track(items: Collection[Item], what: str) -> Iterator[Item]:
    with showing(what) as show:
        for done, item in enumerate(items, 1):
            yield item
            show(done / len(items))


@contextmanager
def showing(what: str) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with the share that is done."""
    work, terminal = Work(what), sys.stderr.isatty()
    due, bar = work.began + (_QUIET_SECONDS if terminal else LOG_SECONDS), None

    def show(share: float) -> None:
        nonlocal due, bar
        work.share = share
        if time.monotonic() < due or share >= 1:
            return
        if terminal:
            from rich.console import Console
            from rich.markup import escape
            from rich.progress import Progress

            if bar is None:
                bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
                bar.add_task(escape(what), total=1)
                bar.start()
            bar.update(bar.task_ids[0], completed=share)
        else:
            log.info("%s: %d%%, %s left", what, 100 * share, clock(work.seconds_left()))
            due = time.monotonic() + LOG_SECONDS

    under_way.append(work)
    try:
        yield show
    finally:
        under_way.remove(work)
        if bar:
            bar.stop()


def clock(seconds: float | None) -> str:
    return "an unknown time" if seconds is None else str(timedelta(seconds=round(seconds)))
