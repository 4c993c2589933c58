"""The start of a process that is fedward's own: the system check, the log, and a quick load of large libraries."""

import atexit
import ctypes
import gc
import logging
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_WINDOWS = (
    "Error: fedward does not run on Windows itself, where it could not keep a site's folder private or its ledger safe "
    "from a crash. Run it in WSL 2 or in Docker: see docs/docker.md."
)
_LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR")
# M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD, in bytes.
_MALLOC = {-1: 2**27, -2: 2**26, -3: 2**25}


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


def keep_freed_memory() -> None:
    """glibc gives a thread's freed tensors back to the system, and the next step pages them in again."""
    if platform.libc_ver()[0] == "glibc":
        for setting, size in _MALLOC.items():
            ctypes.CDLL(None).mallopt(setting, size)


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
