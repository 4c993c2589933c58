"""What a model reads: windows, or one modality's features, with their patients and labels."""

import io
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from safetensors.numpy import load_file, save

from fedward.files import write_atomic

UNLABELLED = -1


@dataclass(frozen=True)
class Samples:
    """n samples. A patient's samples are adjacent, and windows are in order of time.

    keys       n rows: `patient_id`, then `visit_date` (visits) or `sample` (modalities), as text
    rows       float32, scaled by public values: a row a visit if there is a `window`, otherwise a row a sample
    label      int8 [n]: 0, 1 or UNLABELLED
    window     int32 [n, length]: the rows of each window, the index visit last, and -1 as left padding
    quality    float32 [n, indicators]: from 0 (useless) to 1 (clean); one modality's samples only
    follow_up  float32 [n, 2]: the days until follow-up ended, and why; time to event only. The label is then 1 for
               an event that was seen by the last horizon, so its 0 includes those who were censored sooner
    subgroups  int8 [n, the study's subgroups]: places in `subgroup_levels()`; only where the study names some
    """

    keys: pd.DataFrame
    rows: np.ndarray
    label: np.ndarray
    window: np.ndarray | None = None
    quality: np.ndarray | None = None
    follow_up: np.ndarray | None = None
    subgroups: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def patients(self) -> np.ndarray:
        """Each sample's patient, numbered from 0 in order."""
        return pd.factorize(self.keys["patient_id"])[0]

    def inputs(self, chosen: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Dense inputs. A window gains a last column that is 1 at real visits; its padding is all zero."""
        if self.window is None:
            return self.rows[chosen]
        window = self.window[chosen]
        real = (window >= 0)[..., None]
        return np.concatenate([np.where(real, self.rows[window], 0), real], axis=-1, dtype=np.float32)

    def take(self, chosen: np.ndarray) -> Self:
        return replace(
            self,
            keys=self.keys.iloc[np.arange(len(self))[chosen]].reset_index(drop=True),
            rows=self.rows[chosen] if self.window is None else self.rows,
            label=self.label[chosen],
            window=None if self.window is None else self.window[chosen],
            quality=None if self.quality is None else self.quality[chosen],
            follow_up=None if self.follow_up is None else self.follow_up[chosen],
            subgroups=None if self.subgroups is None else self.subgroups[chosen],
        )

    def without(self, patient_ids: Collection[str]) -> Self:
        """With no trace of these patients, not even in rows that no window uses."""
        kept = self.take(~self.keys["patient_id"].isin(patient_ids).to_numpy())
        if kept.window is None:
            return kept
        used = np.unique(kept.window[kept.window >= 0])
        window = np.where(kept.window >= 0, np.searchsorted(used, kept.window), -1).astype(np.int32)
        return replace(kept, rows=kept.rows[used], window=window)

    def save(self, path: Path) -> None:
        arrays = {name: np.ascontiguousarray(part) for name, part in vars(self).items() if isinstance(part, np.ndarray)}
        arrays["keys"] = np.frombuffer(self.keys.to_parquet(index=False), np.uint8)
        write_atomic(path, save(arrays, {"format": "fedward-samples", "version": "1"}), secret=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays = load_file(path)
        return cls(keys=pd.read_parquet(io.BytesIO(arrays.pop("keys").tobytes())), **arrays)
