"""Randomised labels are drawn once for a patient. Fresh draws, run after run, would average out to the true label."""

import json
import logging
import secrets
from collections.abc import Collection

import numpy as np
import pandas as pd

from fedward.errors import Refusal
from fedward.privacy.accounting import Mechanism
from fedward.privacy.noise import randomise_labels
from fedward.samples import UNLABELLED
from fedward.study.modalities import MAX_SAMPLE_BYTES
from fedward.study.schema import Study, VerticalStudy
from fedward_client.storage.folder import SiteFolder
from fedward_client.storage.register import Register, from_blob, to_blob

_DRAWN = np.dtype([("patient", "<u8"), ("sample", f"S{MAX_SAMPLE_BYTES}"), ("true", "i1"), ("told", "i1")])
_KEYS = ["patient", "sample"]
# A draw is of these labels if this part of its samples, or of these, is in both, and this part of each outcome agrees.
_SHARED, _AGREEING = 0.5, 0.7

log = logging.getLogger("fedward")


class Draws:
    """A draw holds what was told of each patient for one kind of label. The ledger charges each draw once."""

    def __init__(self, folder: SiteFolder) -> None:
        self._ledger, self._register = folder.ledger, Register(folder)

    def choose(self, study: Study, labels: pd.DataFrame) -> str:
        """The id of the latest draw of these labels, or a new id if they are other labels or of other patients."""
        given = self._keyed(labels)
        return next((id_ for id_, drawn in self._of(study).items() if _agrees(drawn, given)), secrets.token_hex(8))

    def disagrees(self, study: Study, labels: pd.DataFrame) -> bool:
        """Whether these are not the labels that the study's last run drew from, as when ids have been shuffled."""
        drawn = self._of(study).get(self._last_used(study))
        return drawn is not None and not _agrees(drawn, self._keyed(labels))

    def begin(self, study: Study, draw: str) -> None:
        with self._ledger.transaction() as db:
            db.execute(
                "INSERT OR IGNORE INTO draws VALUES (?, ?, ?)", (draw, _kind(study), to_blob(np.zeros(0, _DRAWN)))
            )

    def told(self, study: VerticalStudy, labels: pd.DataFrame, mechanism: Mechanism) -> np.ndarray:
        """A label to tell for each row of `labels`.

        One that has changed is not drawn again: a change in what is told would show that the true label changed.
        """
        if mechanism.pure_epsilon is None:
            return labels["label"].to_numpy()
        given = self._keyed(labels)
        with self._ledger.transaction() as db:
            stored = db.execute("SELECT labels FROM draws WHERE id = ?", [mechanism.once]).fetchone()
            if mechanism.once and not stored:
                raise Refusal("The label site's ids have changed since this run began. Start a new one.")
            drawn = from_blob(stored[0]) if stored else np.zeros(0, _DRAWN)
            new = given[~given["patient"].isin(drawn["patient"])]
            fresh = np.zeros(len(new), _DRAWN)
            fresh["patient"], fresh["sample"], fresh["true"] = new["patient"], new["sample"], new["label"]
            limit = study.labels.samples_per_patient
            fresh["told"] = randomise_labels(fresh["true"], fresh["patient"], mechanism, per_patient=limit)
            drawn = np.concatenate([drawn, fresh[fresh["told"] != UNLABELLED]])
            db.execute("UPDATE draws SET labels = ? WHERE id = ?", (to_blob(drawn), mechanism.once))
        found = given.merge(pd.DataFrame(drawn), on=_KEYS, how="left").fillna({"told": UNLABELLED})
        if changed := (found["true"] == 1 - found["label"]).sum():
            log.warning("%s: %d label(s) have changed since they were randomised. The draw stays.", study.name, changed)
        return found["told"].to_numpy(np.int8)

    def forget(self, marks: Collection[int] | np.ndarray) -> None:
        """Delete the labels of patients who withdrew."""
        with self._ledger.transaction() as db:
            db.execute("PRAGMA secure_delete = ON")
            for id_, content in db.execute("SELECT id, labels FROM draws").fetchall():
                drawn = from_blob(content)
                if (gone := np.isin(drawn["patient"], np.asarray(marks))).any():
                    db.execute("UPDATE draws SET labels = ? WHERE id = ?", (to_blob(drawn[~gone]), id_))

    def retire(self, study: Study | None = None) -> None:
        """A study's draw, or every one, no longer shows who was told what. So the next is new, and is charged."""
        draw = study and self._last_used(study)
        with self._ledger.transaction() as db:
            db.execute("PRAGMA secure_delete = ON")
            db.execute("DELETE FROM draws WHERE id = coalesce(?, id)", [draw])

    def _last_used(self, study: Study) -> str:
        used = [m.once for run in self._ledger.runs() if run.study == study.name for m in run.mechanisms if m.once]
        return used[-1] if used else ""

    def _of(self, study: Study) -> dict[str, pd.DataFrame]:
        """The draws of a study's kind of label that have any patient, the latest first."""
        with self._ledger.transaction() as db:
            rows = db.execute("SELECT id, labels FROM draws WHERE kind = ? ORDER BY rowid DESC", [_kind(study)])
            return {id_: pd.DataFrame(drawn) for id_, content in rows if len(drawn := from_blob(content))}

    def _keyed(self, labels: pd.DataFrame) -> pd.DataFrame:
        patient, sample = self._register.marks(labels["patient_id"]), [key.encode() for key in labels["sample"]]
        return pd.DataFrame(
            {"patient": patient, "sample": pd.array(sample, object), "label": labels["label"].to_numpy()}
        )


def _agrees(drawn: pd.DataFrame, given: pd.DataFrame) -> bool:
    both = drawn.merge(given, on=_KEYS)
    shared = both["patient"].nunique() / max(1, min(drawn["patient"].nunique(), given["patient"].nunique()))
    return bool(shared >= _SHARED and ((both["true"] == both["label"]).groupby(both["true"]).mean() >= _AGREEING).all())


def _kind(study: Study) -> str:
    assert isinstance(study, VerticalStudy)
    kind = [study.labels.rule, study.labels.epsilon, study.labels.samples_per_patient, study.sample_key]
    # Labels by two horizons mostly agree, and are still different labels.
    return json.dumps([*kind, study.horizons[-1], study.endpoint.event] if study.horizons else kind)
