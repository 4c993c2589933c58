"""A horizontal site's labels and modalities, as one row a sample."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedward.data.findings import Findings
from fedward.inputs import linkage, subgroups
from fedward.inputs.modalities import KEYS, find_table
from fedward.location import Data
from fedward.outcomes import follow_up
from fedward.samples import Samples
from fedward.study.mapping import Mapping
from fedward.study.modalities import Modalities

NO_MODALITY = "no modality has usable input"


class Inputs(NamedTuple):
    """What a model's last block reads, and the rows that it cannot score, each with its reason."""

    samples: Samples
    unscored: pd.DataFrame
    findings: dict[str, Findings]


def read_joined(
    study: Modalities, wanted: pd.DataFrame, data: Data, mapping: Mapping, assets: Path, cache: Path | None
) -> Inputs:
    """`wanted` is as `Labels.frame`. The rows are laid out as `Modalities.spans` says."""
    found, findings = read_each(study, wanted, data, mapping, assets, cache)
    rows, count = np.zeros((len(wanted), study.row_width()), np.float32), len(study.modalities)
    for index, (name, span) in enumerate(study.spans().items()):
        if name in found:
            own = places(found[name].keys, wanted)
            rows[own, span], rows[own, index - count] = found[name].rows.reshape(-1, span.stop - span.start), 1
    return scorable(wanted, rows, rows[:, -count:].sum(axis=1) > 0, findings)


def read_each(
    study: Modalities, wanted: pd.DataFrame, data: Data, mapping: Mapping, assets: Path, cache: Path | None
) -> tuple[dict[str, Samples], dict[str, Findings]]:
    """The samples of each modality that the folder has."""
    found, findings = {}, {name: absent(data, name) for name in study.modalities}
    for name in study.modalities:
        if find_table(data, name, mapping):
            found[name], findings[name] = linkage.samples(study, name, wanted, data, mapping, assets, cache)
    return found, findings


def absent(data: Data, name: str) -> Findings:
    return Findings(notes=[f"{data} has no table for {name}: it counts as missing for everyone."])


def places(keys: pd.DataFrame, among: pd.DataFrame) -> np.ndarray:
    return pd.MultiIndex.from_frame(among[KEYS]).get_indexer(pd.MultiIndex.from_frame(keys[KEYS]))


def scorable(wanted: pd.DataFrame, rows: np.ndarray, usable: np.ndarray, findings: dict[str, Findings]) -> Inputs:
    label, timed = wanted["label"].to_numpy(np.int8), follow_up.of_labels(wanted)
    samples = Samples(wanted[KEYS], rows, label, follow_up=timed, subgroups=subgroups.of_labels(wanted))
    return Inputs(samples.take(usable), wanted.loc[~usable, KEYS].assign(reason=NO_MODALITY), findings)
