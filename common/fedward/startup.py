"""The start of a process that is fedward's own: the system check, the log, and a quick load of large libraries."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_WINDOWS = (
    "Error: fedward does not run on Windows itself, where it could not keep a site's folder private or its ledger safe "
    "from a crash. Run it in WSL 2 or in Docker: see docs/docker.md."
)
_LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR")


def refuse_windows() -> None:
    if sys.platform == "win32":
        sys.exit(_WINDOWS)


def start_process() -> None:
    """Refuse Windows, and log to the standard output with times and levels."""
    refuse_windows()
    if (level := (os.environ.get("FEDWARD_LOG_LEVEL") or "INFO").upper()) not in _LOG_LEVELS:
        sys.exit(f"Error: FEDWARD_LOG_LEVEL is '{level}'. Choose from {', '.join(_LOG_LEVELS)}.")
    handler = logging.StreamHandler(sys.stdout)
    time = "%H:%M:%S" if sys.stdout.isatty() else "%Y-%m-%dT%H:%M:%S%z"
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", time))
    log = logging.getLogger("fedward")
    log.addHandler(handler)
    log.setLevel(level)
    log.propagate = False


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
