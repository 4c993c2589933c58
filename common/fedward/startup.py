"""Load large libraries quickly, in a process that is fedward's own."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loading() -> Iterator[None]:
    """What is made inside lasts until the process ends, so the garbage collector never looks at it.

    It would otherwise do so many times as torch loads. In a forked child it would copy every page.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or libraries that count their objects at exit report leaks
