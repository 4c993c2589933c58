"""A study's cost, as data and in words. Nothing here reads a patient."""

import math
import textwrap
from typing import Any

from fedward.plugins import papers
from fedward.privacy.plan import Plan
from fedward.privacy.private_settings import non_private_settings
from fedward.privacy.releases import Disclosure, Noised, Relay, Unbounded
from fedward.study.schema import Study
from fedward.study.task import DESCRIBE, TRAIN

_SCOPES = {Noised: "Yes", Unbounded: "No", Disclosure: "No", Relay: "Not needed"}
SHARED_NOISE = (
    "The sites share the noise, so only their encrypted sum is private. That rests on the other sites adding their "
    "shares and keeping them secret, and on the server following the protocol and not colluding with the key holder."
)


def statement(study: Study, plan: Plan) -> dict[str, Any]:
    """The `privacy` part of summary.json. An epsilon is None where there is no bound."""
    trains_apart = plan.task == TRAIN and study.split.test_sites
    found: dict[str, Any] = {
        "task": plan.task,
        "epsilon": bounded(plan.epsilon()),
        "delta": plan.delta,
        "unit": study.privacy.unit,
        "rounds": plan.rounds,
        "noise": "shared" if plan.shared_noise else "local",
        "releases": [
            {
                "name": m.name,
                "patients": "training" if m.patients[0] or trains_apart else "all" if m.patients[1] == 1 else "test",
                "noise_multiplier": m.noise,
                "sample_rate": m.sample_rate,
                "steps": m.steps * m.releases,
            }
            for m in plan.mechanisms
        ],
        "outside_epsilon": [
            *dict.fromkeys(f"{r.what}." for r in plan.releases if isinstance(r, Disclosure) and not r.optional)
        ],
        "leaves": what_leaves(plan),
    }
    if plan.labels:
        found["label_epsilon"] = plan.labels.pure_epsilon
    elif found["epsilon"] and (study.kind == "horizontal" or plan.task == DESCRIBE):
        counts = sorted({1, 2, 3, plan.sites_per_patient})
        found["sites_per_patient"] = plan.sites_per_patient
        found["epsilon_by_sites"] = {str(count): plan.epsilon(sites=count) for count in counts}
        if study.kind == "vertical":
            found["sites_of"] = "each modality"
    if non_private_settings(study):
        found["unbounded_because"] = papers("release").reasons(study)
        found["nominal"] = papers("nominal").nominal_figures(study, plan.rounds)
    return found


def what_leaves(plan: Plan) -> list[dict[str, str]]:
    """A row for each kind of release, and for what every reply or refusal holds."""
    rows = [(release.what, release.reader, _SCOPES[type(release)]) for release in plan.releases]
    rows += [
        ("The site's history of charges and withdrawals, encrypted", "Only the site itself", _SCOPES[Relay]),
        ("The site's name, address, timing and refusals. A refusal has no id, value or count", "The coordinator", "No"),
    ]
    return [dict(zip(("what", "reader", "inside_epsilon"), row, strict=True)) for row in dict.fromkeys(rows)]


def bounded(epsilon: float) -> float | None:
    return None if math.isinf(epsilon) else epsilon


def in_words(privacy: dict[str, Any]) -> str:
    if privacy.get("unbounded_because"):
        return "Epsilon is unbounded: under this study's settings, nothing limits what is revealed about one patient."
    if privacy["epsilon"] is None:
        return "Epsilon is unbounded: privacy is switched off, and nothing limits what the model reveals."
    unit, covered = privacy["unit"], "every noised statistic"
    if privacy.get("task", TRAIN) == TRAIN:
        covered = f"the model, all {privacy['rounds']} rounds and {covered}"
    sentences = [f"Epsilon {privacy['epsilon']:.2f} at delta {privacy['delta']:g}, per {unit}, covers {covered}."]
    if by_sites := privacy.get("epsilon_by_sites"):
        most = privacy["sites_per_patient"]
        others = ", ".join(f"{cost:.2f} at {count}" for count, cost in by_sites.items() if count != str(most))
        where = "one site" if most == 1 else f"up to {most} sites"
        where += f" of {privacy['sites_of']}" if "sites_of" in privacy else ""
        sentences.append(f"That is for a {unit} at {where}; by the number of sites it is {others}.")
    if start := privacy.get("with_start"):
        both = (
            f"epsilon is at most {start['epsilon']:.2f} at delta {start['delta']:g}"
            if start["epsilon"]
            else "nothing bounds what the model reveals"
        )
        sentences.append(
            f"Training started from a model made elsewhere. For a {unit} who was also in that model's data, {both}."
        )
    if whole := privacy.get("epsilon_with_description"):
        sentences.append(f"With the study's description (the flow of patients and Table 1), epsilon is {whole:.2f}.")
    if privacy.get("noise") == "shared":
        sentences.append(SHARED_NOISE)
    return " ".join(sentences)


def as_text(privacy: dict[str, Any]) -> str:
    lines = [in_words(privacy), *(f"  - {reason}" for reason in privacy.get("unbounded_because", ()))]
    if nominal := privacy.get("nominal"):
        lines += ["", "Nominal figures, which are no guarantee:"]
        lines += [f"  - epsilon {n['epsilon']:.1f} for {n['steps']:,} step(s): {n['counts']}" for n in nominal]
    if not privacy.get("unbounded_because"):
        lines += ["", f"  {'release':<22}{'patients':<10}{'steps':>6}{'sampled':>9}{'noise':>9}"]
        lines += [
            f"  {r['name']:<22}{r['patients']:<10}{r['steps']:>6}{r['sample_rate']:>9.0%}{r['noise_multiplier']:>9.2f}"
            for r in privacy["releases"]
        ]
    lines += ["", "What can leave a site:"]
    for row in privacy["leaves"]:
        text = f"{row['what']}. Read by: {row['reader'].lower()}. Inside epsilon: {row['inside_epsilon'].lower()}."
        lines.append(textwrap.fill(text, 120, initial_indent="  - ", subsequent_indent="    "))
    return "\n".join(lines)
