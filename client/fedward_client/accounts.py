"""The ledger as `fedward-client ledger` shows it."""

import unicodedata
from collections import defaultdict
from typing import Any

import numpy as np

from fedward.privacy.ledger import DELTA, DISCLOSURE, EVIDENCE, SHARED_NOISE
from fedward.privacy.statement import bounded
from fedward_client.storage.folder import SiteFolder
from fedward_client.storage.register import SCREENING, Register


def accounts(folder: SiteFolder, *, with_log: bool = False) -> dict[str, Any]:
    """An epsilon or a cap is None where there is no bound."""
    datasets, ledger, screened = {}, folder.ledger, defaultdict[str, dict[str, dict]](dict)
    for each in Register(folder).disclosures():
        if each.screening:
            found = screened[each.run].setdefault(each.screening, {"time": each.time, "patients": set()})
            found["patients"].update(each.patients["patient"].tolist())
    for name, cap in ledger.caps().items():
        own = [run for run in ledger.runs() if run.dataset == name and run.state != "offered"]
        runs = [
            {
                "id": run.id,
                "study": run.study,
                "state": run.state,
                "epsilon": bounded(ledger.spent(name, run.id)),
                "outside_epsilon": ledger.recorded(run.id, DISCLOSURE, EVIDENCE),
                "shared_noise": bool(ledger.recorded(run.id, SHARED_NOISE)),
                "screenings": [
                    {"id": id_, "time": found["time"], "patients": len(found["patients"])}
                    for id_, found in screened[run.id].items()
                ],
            }
            for run in own
        ]
        models = len({(run.id, pin.split(" from ")[0]) for run in own for pin in ledger.recorded(run.id, EVIDENCE)})
        datasets[name] = {
            "epsilon": bounded(ledger.spent(name)),
            "cap": bounded(cap),
            "models_with_evidence": models,
            "shares_budget_with": [other for other, shared in ledger.overlaps(name).items() if shared],
            "runs": runs,
        }
    return {"delta": DELTA, "datasets": datasets} | ({"log": ledger.entries()} if with_log else {})


def as_text(found: dict[str, Any]) -> str:
    lines = []
    for name, dataset in found["datasets"].items():
        lines.append(f"{name}: epsilon {_number(dataset['epsilon'])}, cap {_number(dataset['cap'])}, delta {DELTA:g}")
        if others := dataset["shares_budget_with"]:
            lines.append(f"  That includes the runs of {', '.join(others)}, with which it has patients in common.")
        for run in dataset["runs"]:
            outside = f"  outside epsilon: {', '.join(run['outside_epsilon'])}" if run["outside_epsilon"] else ""
            if run["shared_noise"]:
                outside = f"  shared noise: rests on the other parties{outside}"
            lines.append(f"  {run['id']}  {run['study']}  {run['state']}  epsilon {_number(run['epsilon'])}{outside}")
            lines += [f"    screening {s['id']}  {s['time']}  {s['patients']} patient(s)" for s in run["screenings"]]
        if dataset["models_with_evidence"]:
            lines.append(f"  Evidence from {dataset['models_with_evidence']} model(s) has left this site.")
    for entry in found.get("log", ()):
        cost = "" if entry["epsilon"] is None else f"  (run at epsilon {entry['epsilon']:.3f})"
        lines.append(f"{entry['time']}  {entry['run'] or '-':<22}  {entry['bytes']:>10} bytes  {entry['what']}{cost}")
    return "\n".join(lines) or "Nothing is approved, and nothing is spent."


def about_patient(folder: SiteFolder, patient_id: str) -> dict[str, Any]:
    """Each run whose export held the patient, and each disclosure about them."""
    register, ledger, patient_id = Register(folder), folder.ledger, unicodedata.normalize("NFC", patient_id.strip())
    (mark,), runs = register.marks([patient_id]), {run.id: run for run in ledger.runs() if run.state != "offered"}
    exports, left = {export.run: export for export in register.exports() if export.run in runs}, []
    for export in exports.values():
        if mark in export.patients["patient"]:
            cost = _number(bounded(ledger.spent(export.dataset, export.run)))
            outside = ledger.recorded(export.run, DISCLOSURE)
            what = " and ".join([f"noised sums over patients, at epsilon {cost}", *outside])
            left.append({"time": export.time, "run": export.run, "what": what, "to": f"the study {export.study}"})
    for each in register.disclosures():
        for own in each.patients[each.patients["patient"] == mark]:
            until = "" if np.isnat(own["until"]) else f", dated up to {own['until'].astype('M8[D]')}"
            stage = f"screening {each.screening}" if each.screening else "training"
            what = f"{each.what}: {own['samples']} sample(s){until}, in {stage}"
            left.append({"time": each.time, "run": each.run, "what": what, "to": each.recipient})
    return {
        "patient": patient_id,
        "withdrawn": bool(folder.withdrawn([patient_id])),
        "left": sorted(left, key=lambda entry: entry["time"]),
        "runs_with_unknown_patients": sorted(runs.keys() - exports.keys()),
        "screenings_with_unknown_patients": sum(bool(event.detail.get("lost")) for event in ledger.events(SCREENING)),
    }


def patient_as_text(found: dict[str, Any]) -> str:
    lines = [f"{entry['time']}  {entry['run']}  to {entry['to']}: {entry['what']}" for entry in found["left"]]
    lines = lines or [f"The ledger has nothing about '{found['patient']}'. An id must be written as in the data."]
    if found["withdrawn"]:
        lines.append("The patient has withdrawn. Runs that began after that read nothing of theirs.")
    if unknown := found["runs_with_unknown_patients"]:
        lines.append(f"The ledger does not know who was in run(s) {', '.join(unknown)}, or in their screenings.")
    if lost := found["screenings_with_unknown_patients"]:
        lines.append(f"A restore lost who was in {lost} screening(s).")
    return "\n".join(lines)


def _number(epsilon: float | None) -> str:
    return "unbounded" if epsilon is None else f"{epsilon:.2f}"
