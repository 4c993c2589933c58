"""What a training run's summary says beside its own results. All of it is public already, so it costs nothing more."""

import hashlib
import json
import logging
from typing import TYPE_CHECKING, Any

from fedward.enrolment.charter import REHEARSAL, Charter
from fedward.privacy.accounting import Mechanism
from fedward.privacy.size_warning import size_warning
from fedward.study.inputs import features_of
from fedward.study.task import DESCRIBE
from fedward_server.checkpoint import Checkpoint, runs_in

if TYPE_CHECKING:
    from fedward_server.tasks.train import Coordinator

log = logging.getLogger("fedward")


def complete(run: "Coordinator") -> None:
    from fedward.reports.description_page import write_csvs

    state, summary, privacy = run.state, run.state.summary, run.state.summary["privacy"]
    if state.id.startswith(REHEARSAL):
        return
    summary["too_small"] = _too_small(run)
    if summary["too_small"]:
        log.warning("%s", summary["too_small"]["words"])
    summary["lineage"] = state.lineage
    if state.imported:
        own, its = privacy["epsilon"], state.imported["epsilon"]
        privacy["with_start"] = {
            "epsilon": own and its and own + its,
            "delta": privacy["delta"] + state.imported["delta"],
        }
        if state.imported.get("noise") == "shared":
            privacy["noise"] = "shared"
    if described := _described(run):
        found = described.summary
        summary["description"] = {
            "run": described.id,
            "epsilon": found["privacy"]["epsilon"],
            "sites": found["site_names"],
        }
        summary["description"] |= {key: found[key] for key in ("flow", "table1", "curves")}
        write_csvs(run.folder, found)
        shared = found["privacy"]["noise"] == "shared"
        privacy["epsilon_with_description"] = run.epsilon_with(
            [Mechanism.load_all(described.mechanisms)], shared=shared
        )


def cohort_of(charter: Charter) -> str:
    """A digest of what decides who is described, and how. New centres and scales leave it as it is."""
    study = charter.study
    kept = study.model_dump(mode="json", include={"endpoint", "include", "index_visits", "time_axis", "sample_key"})
    features = {name: [f.kind, list(f.levels), f.required, f.fill, f.derive] for name, f in features_of(study).items()}
    roster = {name: member.holds for name, member in charter.roster.items()}
    return hashlib.sha256(json.dumps([kept, features, roster], sort_keys=True).encode()).hexdigest()[:16]


def _described(run: "Coordinator") -> Checkpoint | None:
    finished = [state for state in runs_in(run.folder.parent, DESCRIBE) if "report" in state.steps_done]
    if finished and finished[-1].summary["cohort"] != cohort_of(run.charter):
        log.warning("The sites or the cohort have changed since %s, so the report has no Table 1.", finished[-1].id)
        return None
    return finished[-1] if finished else None


def _too_small(run: "Coordinator") -> dict[str, Any] | None:
    split, sizes = run.study.split, run.state.sizes.get(run.last)
    if not sizes:
        return None
    patients = max(1, round(sum(sizes.values()) / (1 - split.test - split.validation)))
    basis = f"By the sites' noised sizes, about {patients:,} patients took part"
    return size_warning(run.charter.study, run.state.rounds, patients=patients, sites=len(sizes), basis=basis)
