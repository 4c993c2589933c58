"""`deal_by: window`: a simulation that partitions windows, so that one patient can be at many sites."""

from pathlib import Path
from typing import Any

import numpy as np

from fedward.files import write_atomic
from fedward.inputs.visits.windows import Windows, write_shards
from fedward.location import Data
from fedward.study.cohort import DEALT_WINDOWS, Cohort


def by_window(study: Cohort, data: Data, windows: Windows, sites: np.ndarray, out: Path) -> dict[str, Any]:
    """A site gets the list of its windows and all visits of their patients, so every site splits a patient alike."""
    shards: dict[str, Any] = {}
    for site in np.unique(sites).tolist():
        own, folder = windows.samples.keys[sites == site], out / site / "data"
        shards |= write_shards(study, data, windows.mapping, dict.fromkeys(own["patient_id"], site), {site: folder})
        write_atomic(folder / DEALT_WINDOWS, own.to_parquet(index=False), secret=True)
    return shards
