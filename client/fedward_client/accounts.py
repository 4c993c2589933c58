"""The ledger as `fedward-client ledger` shows it."""

from typing import Any

from fedward.privacy.ledger import DELTA, Ledger
from fedward.privacy.statement import bounded

# The pin that marks such a run in the ledger. It also starts the names of the sums that a key holder has opened.
SHARED_NOISE = "shared noise"


def accounts(ledger: Ledger, *, with_log: bool = False) -> dict[str, Any]:
    """An epsilon or a cap is None where there is no bound."""
    datasets = {}
    for name, cap in ledger.caps().items():
        pins = {run: ledger.pinned(run.id) for run in ledger.runs() if run.dataset == name and run.state != "offered"}
        runs = [
            {
                "id": run.id,
                "study": run.study,
                "state": run.state,
                "epsilon": bounded(ledger.spent(name, run.id)),
                "outside_epsilon": [what for what in pinned if not what.startswith(SHARED_NOISE)],
                "shared_noise": SHARED_NOISE in pinned,
            }
            for run, pinned in pins.items()
        ]
        models = sum(any(what.startswith("evidence") for what in pinned) for pinned in pins.values())
        datasets[name] = {
            "epsilon": bounded(ledger.spent(name)),
            "cap": bounded(cap),
            "models_with_evidence": models,
            "runs": runs,
        }
    return {"delta": DELTA, "datasets": datasets} | ({"log": ledger.entries()} if with_log else {})


def as_text(found: dict[str, Any]) -> str:
    lines = []
    for name, dataset in found["datasets"].items():
        lines.append(f"{name}: epsilon {_number(dataset['epsilon'])}, cap {_number(dataset['cap'])}, delta {DELTA:g}")
        for run in dataset["runs"]:
            outside = f"  outside epsilon: {', '.join(run['outside_epsilon'])}" if run["outside_epsilon"] else ""
            outside = "  shared noise: rests on the other parties" * run["shared_noise"] + outside
            lines.append(f"  {run['id']}  {run['study']}  {run['state']}  epsilon {_number(run['epsilon'])}{outside}")
        if dataset["models_with_evidence"]:
            lines.append(f"  Evidence from {dataset['models_with_evidence']} model(s) has left this site.")
    for entry in found.get("log", ()):
        cost = "" if entry["epsilon"] is None else f"  (run at epsilon {entry['epsilon']:.3f})"
        lines.append(f"{entry['time']}  {entry['run'] or '-':<22}  {entry['bytes']:>10} bytes  {entry['what']}{cost}")
    return "\n".join(lines) or "Nothing is approved, and nothing is spent."


def _number(epsilon: float | None) -> str:
    return "unbounded" if epsilon is None else f"{epsilon:.2f}"
