"""Where a run's patients come from: the site's data, less those who withdrew, or made-up data for a rehearsal."""

import logging
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Protocol

import numpy as np
import pandas as pd

from fedward.data.findings import Findings
from fedward.files import check_assets
from fedward.inputs.identities import Identities, match_keys
from fedward.inputs.joined import NO_MODALITY, read_joined, scorable
from fedward.inputs.modalities import KEYS, find_table, read_labels, read_modality
from fedward.inputs.visits.windows import read_windows
from fedward.outcomes import follow_up
from fedward.samples import Samples
from fedward.study.cohort import DEALT_WINDOWS
from fedward.study.modalities import QUALITY_INDICATORS
from fedward.study.schema import HorizontalStudy, Study, VerticalStudy
from fedward_client.storage.folder import Approval, SiteFolder

# The column of a window's keys that says whether a simulation dealt it to this site.
DEALT = "dealt"

log = logging.getLogger("fedward")


class Source(Protocol):
    def windows(self, study: HorizontalStudy, read: Samples | None = None) -> Samples: ...

    def labels(self, study: VerticalStudy) -> pd.DataFrame: ...

    def keys(self, study: VerticalStudy, modality: str) -> pd.DataFrame:
        """The patient_id and sample of all that the site holds. A table with no sample key has "" for it."""

    def match_keys(self, study: VerticalStudy, part: str) -> list[dict[str, str]]:
        """For each key of `alignment.match_on`, its value by patient."""

    def exported(self, modality: str) -> date:
        """The day on which the modality's table was last written."""

    def features(self, study: VerticalStudy, modality: str, wanted: pd.DataFrame) -> Samples: ...


class SiteData:
    def __init__(self, folder: SiteFolder, approval: Approval, assets: Path | None = None) -> None:
        self._folder, self._approval = folder, approval
        self._assets = assets or folder.assets(approval.charter.study.name)
        self._files = approval.data, approval.mapping

    def windows(self, study: HorizontalStudy, read: Samples | None = None) -> Samples:
        """`read` are the export's windows, if the caller has them."""
        if study.modalities:
            check_assets(self._assets, self._approval.charter.assets)
            joined = read_joined(study, self.labels(study), *self._files, self._assets, self._folder.cache)
            _log_exclusions(joined.findings | {"labels": Findings(exclusions={NO_MODALITY: len(joined.unscored)})})
            return joined.samples
        samples = read_windows(study, *self._files, allow_empty=True).samples if read is None else read
        data = self._approval.data
        if study.deal_by == "window" and isinstance(data, Path) and (listed := data.with_name(DEALT_WINDOWS)).exists():
            own = pd.MultiIndex.from_frame(pd.read_parquet(listed))
            dealt = pd.MultiIndex.from_frame(samples.keys).isin(own)
            samples = replace(samples, keys=samples.keys.assign(**{DEALT: dealt}))
        return samples.without(self._folder.withdrawn(samples.keys["patient_id"]))

    def labels(self, study: Study) -> pd.DataFrame:
        frame = read_labels(study, *self._files).frame
        return frame[~frame["patient_id"].isin(self._folder.withdrawn(frame["patient_id"]))]

    def keys(self, study: VerticalStudy, modality: str) -> pd.DataFrame:
        keys = read_modality(study, modality, *self._files).keys
        return keys[~keys["patient_id"].isin(self._folder.withdrawn(keys["patient_id"]))]

    def match_keys(self, study: VerticalStudy, part: str) -> list[dict[str, str]]:
        """Someone who withdrew still makes a key shared. Otherwise their twin could be linked to their record."""
        return match_keys(study.alignment, Identities(study, *self._files).of(part))

    def exported(self, modality: str) -> date:
        table = find_table(self._approval.data, modality, self._approval.mapping)
        return date.fromtimestamp(table.stat().st_mtime) if isinstance(table, Path) else date.today()

    def features(self, study: VerticalStudy, modality: str, wanted: pd.DataFrame) -> Samples:
        check_assets(self._assets, self._approval.charter.assets)
        data = read_modality(study, modality, *self._files)
        samples, findings = data.samples(wanted, self._assets, self._folder.cache)
        _log_exclusions({modality: findings})
        return samples


def _log_exclusions(findings: dict[str, Findings]) -> None:
    for name, found in findings.items():
        for reason, count in found.exclusions.items():
            if count:
                log.info("%s: left out %d: %s.", name, count, reason)


class MadeUp:
    """Random numbers in the study's shapes. It is given no way to reach the site's data."""

    def __init__(self, study: HorizontalStudy | VerticalStudy, site: str, sites_of: dict[str, list[str]]) -> None:
        count = min(200, study.alignment.max_patients, study.alignment.max_samples) if study.kind == "vertical" else 60
        self._ids = [f"made-up-{number:04}" for number in range(count)]
        self._site, self._sites_of = site, sites_of
        self._random = np.random.default_rng()

    def windows(self, study: HorizontalStudy, read: Samples | None = None) -> Samples:
        count, keys = len(self._ids), pd.DataFrame({"patient_id": self._ids})
        if study.modalities:
            labels, rows = self.labels(study), self._random.random((count, study.row_width()), np.float32)
            rows[:, -len(study.modalities) :] = 1
            return scorable(labels, rows, np.ones(count, bool), {}).samples
        rows = self._random.standard_normal((count * study.window, len(study.inputs())), np.float32)
        window = np.arange(len(rows), dtype=np.int32).reshape(count, -1)
        label = (rows[window[:, -1], 0] + self._random.standard_normal(count) > 1).astype(np.int8)
        timed = follow_up.of_labels(self._followed(study, keys.assign(label=label)))
        return Samples(keys.assign(visit_date="0"), rows, label, window, follow_up=timed)

    def labels(self, study: Study) -> pd.DataFrame:
        label = (self._random.random(len(self._ids)) < study.event_rate).astype(np.int8)
        frame = pd.DataFrame({"patient_id": self._ids, "sample": "", "label": label, "date": np.datetime64("NaT", "s")})
        return self._followed(study, frame)

    def _followed(self, study: Study, labels: pd.DataFrame) -> pd.DataFrame:
        if not study.horizons:
            return labels
        days = self._random.random(len(labels)) * study.horizons[-1] * (2 - labels["label"])
        return labels.assign(days=days, status=labels["label"])

    def keys(self, study: VerticalStudy, modality: str) -> pd.DataFrame:
        sites = self._sites_of[modality]
        return pd.DataFrame({"patient_id": self._ids[sites.index(self._site) :: len(sites)], "sample": ""})

    def match_keys(self, study: VerticalStudy, part: str) -> list[dict[str, str]]:
        return [{id_: id_ for id_ in self._ids} for _ in study.alignment.match_on]

    def exported(self, modality: str) -> date:
        return date.today()

    def features(self, study: VerticalStudy, modality: str, wanted: pd.DataFrame) -> Samples:
        rows = self._random.random((len(wanted), *study.modalities[modality].shape()), np.float32)
        quality = np.ones((len(wanted), QUALITY_INDICATORS), np.float32)
        return Samples(wanted[KEYS].reset_index(drop=True), rows, wanted["label"].to_numpy(np.int8), quality=quality)
