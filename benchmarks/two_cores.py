"""A site's long steps on two cores, beside the same on one. Here the "peer" is the one core.

Each side is a process that may run on so many cores and has no OMP_NUM_THREADS, as on a real host. Only the step is
timed. The large input is ten times the small one.
"""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

from fedward.startup import keep_freed_memory

FACTOR = {"small": 1, "large": 10}
step = None


def features(folder, factor):
    """Of 100 or 1,000 photographs, with an empty cache."""
    import image_features

    return image_features.our_features(folder, image_features.SIDES["small"], 100 * factor)[0]


def alignment(_, factor):
    """Both sides of it, with 2,000 or 20,000 ids each."""
    from fedward.crypto.alignment import BlindList

    ids = [f"P{number}" for number in range(2000 * factor)]
    label_site, other = BlindList.of(ids, len(ids)), BlindList.of(ids, len(ids))
    return lambda: label_site.links(other.answer(label_site.offer()))


def deep_round(folder, factor):
    """The `ms` study's private step, with the deep path, at a site of 5,000 or 50,000 patients. 70% of them train."""
    from fedward import diseases
    from fedward.inputs.visits.windows import read_windows
    from fedward.study.load import load_study
    from fedward.study.mapping import Mapping
    from private_step import our_step

    diseases.synthesise("ms", folder / "visits.csv", patients=3500 * factor, seed=11)
    return our_step(study := load_study("ms"), read_windows(study, folder / "visits.csv", Mapping()).samples)


def prepare(make, folder, factor):
    global step
    keep_freed_memory()  # as a site does
    step = make(folder, factor)


def take_step():
    step()


@contextmanager
def row(size, *, make):
    allowed, sides = sorted(os.sched_getaffinity(0)), []
    with ExitStack() as stack:
        for count in (2, 1):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            sides.append(stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))))
            os.sched_setaffinity(0, allowed[:count])
            with patch.dict(os.environ):
                del os.environ["OMP_NUM_THREADS"], os.environ["OPENBLAS_NUM_THREADS"]
                sides[-1].submit(prepare, make, folder, FACTOR[size]).result()
            os.sched_setaffinity(0, allowed)
        manner = {"turns": 3} if size == "small" else {"turns": 1, "warm_up": False}
        yield *(lambda side=side: side.submit(take_step).result() for side in sides), manner


ROWS = {f"two_cores_{make.__name__}": partial(row, make=make) for make in (features, alignment, deep_round)}
