"""How well each site's samples match the label site's, and what the label site is told of that."""

import logging
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from fedward.data.codes import is_in
from fedward.data.table import write_csv
from fedward.errors import Refusal
from fedward.files import write_atomic
from fedward.inputs.modalities import KEYS
from fedward.prediction import as_written
from fedward.privacy.disclosures import MATCH
from fedward.study.schema import VerticalStudy
from fedward.training.evidence import ABSENT, WITHHELD
from fedward.training.trained import Model

MATCHES = "matches.json"
# Sample keys differ if this part of the samples, on both sides, has keys that the other side never uses.
_FOREIGN = 0.25

log = logging.getLogger("fedward")


class Match(NamedTuple):
    """What a site tells the label site about the samples that it was assigned."""

    usable: int
    withheld: int
    keys_differ: bool
    exported: date

    def pack(self) -> bytes:
        return MATCH.pack(*self[:-1], self.exported.toordinal())

    @classmethod
    def unpack(cls, content: bytes) -> Self:
        usable, withheld, differ, day = MATCH.unpack(content)
        return cls(usable, withheld, differ, date.fromordinal(day))

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"exported": self.exported.isoformat()}


def keys_differ(wanted: pd.DataFrame, held: pd.DataFrame) -> bool:
    """As when one site writes R and L, and the other OD and OS."""
    own = held.loc[is_in(held["patient_id"], wanted["patient_id"]) & (held["sample"] != ""), "sample"]
    foreign = min(np.sum(~is_in(own, wanted["sample"])), np.sum(~is_in(wanted["sample"], held["sample"])))
    return bool(foreign and foreign >= _FOREIGN * len(wanted))


def in_words(match: dict[str, Any]) -> str:
    share = f" ({match['usable'] / match['assigned']:.0%})" if match["assigned"] else ""
    sentences = [
        f"{match['site']} shares {match['patients']:,} patient(s), and has usable {match['modality']} for "
        f"{match['usable']:,} of their {match['assigned']:,} sample(s){share}, in an export of {match['exported']}."
    ]
    if match["withheld"]:
        sentences.append(f"Its bounds on a patient's samples or screenings withhold {match['withheld']:,}.")
    if match["keys_differ"]:
        sentences.append("It seems to write its sample keys differently.")
    if match["at_several_sites"]:
        sentences.append(f"{match['at_several_sites']:,} are at another site too, and train no encoder.")
    return " ".join(sentences)


def refuse_poor_matches(study: VerticalStudy, matches: Sequence[dict[str, Any]]) -> None:
    for match in matches:
        if match["keys_differ"]:
            raise Refusal(
                "{} and the label site write '{}' differently, such as R for OD. One of them can translate it with "
                "`codes` in its mapping. Nothing was spent.",
                match["site"],
                str(study.sample_key),
            )
        if match["usable"] < study.alignment.min_shared:
            raise Refusal(
                "{} has usable {} for too few of the label site's samples (the study's alignment.min_shared). Its log "
                "gives the reasons, such as dates after the labels'. Nothing was spent.",
                match["site"],
                match["modality"],
            )


def write_gaps(
    risks: Path,
    model: Model,
    wanted: pd.DataFrame,
    shared: pd.DataFrame,
    sent: np.ndarray,
    matches: Sequence[dict[str, Any]],
    unanswered: np.ndarray,
) -> None:
    """Beside a screening's risks: each modality that a sample lacks and why, and each site's part in words."""
    assert isinstance(model.study, VerticalStudy)
    gaps, lines = [], list(map(in_words, matches))
    absent = "no site's export has this patient"
    if model.study.alignment.match_on:
        absent += ", or the match keys do not link them"
    for name, codes, silent in zip(model.study.modalities, sent.T, unanswered.T, strict=True):
        held = is_in(wanted["patient_id"], shared.loc[shared["block"] == name, "patient_id"])
        reasons = {
            "a site that may have it refused, or did not answer by the deadline": silent,
            absent: ~held,
            "withheld: beyond the site's bounds on a patient's samples or screenings": codes == WITHHELD,
            "the site has the patient, but no usable input for this sample": codes == ABSENT,
        }
        reason = np.select(list(reasons.values()), list(reasons), "")
        gaps.append(wanted[KEYS].assign(modality=name, reason=reason)[reason != ""])
        for why, count in gaps[-1]["reason"].value_counts().items():
            lines.append(f"{count:,} of {len(wanted):,} sample(s) lack {name}: {why}.")
            log.warning("%s: %s", model.study.name, lines[-1])
    if len(lacking := pd.concat(gaps)):
        write_csv(as_written(model, lacking), listed := risks.with_suffix(".unscored-modalities.csv"))
        lines.append(f"They are listed in {listed.name}. If an export is older than their visit, ask for a fresh one.")
    write_atomic(risks.with_suffix(".txt"), "\n".join(lines) + "\n", secret=True)
