"""The server's part in alignment, evidence and screening. It passes on what it cannot read."""

import logging
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from fedward.errors import Refusal
from fedward.privacy.disclosures import evidence_sums
from fedward.study.schema import FUSION, VerticalStudy
from fedward.study.task import TRAIN, task_of
from fedward.training.fusion import sent_width
from fedward_proto.payloads_pb2 import Encrypted, Reply, Request, Sealed
from fedward_server.federation import Asked, Federation, Refused, Take

# By block. A screening takes out each site that does not answer a step in time, and goes on with the rest.
Sites = Mapping[str, list[str]]
# A site that stays connected has this many deadlines to compute a screening's features.
_FEATURE_DEADLINES = 6

log = logging.getLogger("fedward")


def match(federation: Federation, sites: Sites, screening: str = "") -> Sequence[Sealed]:
    """Private set intersection between the label site and each other site, which then computes its features.

    The label site sees how many samples each can use. In training it then gives their labels, which are returned.
    """
    log.info("Aligning patients.")

    def from_label_site(task: str, sealed: Sequence[Sealed] = (), *, answered: bool = True) -> list[Sealed]:
        ends = _ends(federation, sites)
        request = Request(task=task, screening=screening, sealed=sealed)
        reply = federation.one(
            federation.charter.label_site.name, request, partial(_check_ends, ends if answered else ())
        )
        return [end for end in reply.sealed if (end.site, end.block) in ends]

    def from_sites(task: str, sealed: Sequence[Sealed]) -> list[Sealed]:
        found = _relay(federation, task, sealed, screening, _check_answer)
        _keep(sites, {block: list(replies) for block, replies in found.items()}, task)
        return [
            Sealed(site=site, block=block, box=reply.sealed[0].box)
            for block, replies in found.items()
            for site, reply in replies.items()
        ]

    assigned = from_label_site("assign", from_sites("answer", from_label_site("offer")))
    log.info("The sites are computing features.")
    labelled = not screening and task_of(federation.run_id) == TRAIN
    return from_label_site("review", from_sites("accept", assigned), answered=labelled)


def send_labels(federation: Federation, sealed: Sequence[Sealed]) -> None:
    _relay(federation, "label", sealed, "")


def send_evidence(
    federation: Federation,
    sites: Sites,
    weights: Mapping[str, bytes],
    screening: str = "",
    prevalence: float | None = None,
) -> None:
    """Add each modality's encrypted evidence for each model, and give the sums to the label site."""
    study, label_site = _study(federation), federation.charter.label_site.name
    check = partial(federation.check_key, use="evidence", screening=screening)
    key = federation.one(label_site, Request(task="evidence_key", screening=screening), check).key
    length, totals = study.alignment.max_samples * sent_width(study), dict[str, Encrypted]()
    names = evidence_sums(study, task_of(federation.run_id))
    for task in dict.fromkeys(task for task, _ in names):
        asked = {
            block: federation.ask(
                sites[block], Request(task=task, block=block, weights=weights.get(block), key=key, screening=screening)
            )
            for block in study.modalities
        }
        sums = {b: federation.add(asked[b], length=length, **_waiting(federation, asked[b], screening)) for b in asked}
        _keep(sites, {block: added for block, (_, added) in sums.items()}, task)
        totals |= {names[task, block]: total for block, (total, added) in sums.items() if added}
    roster = _ends(federation, {block: federation.charter.sites_of(block) for block in study.modalities})
    absent = [Sealed(site=site, block=block) for site, block in sorted(roster - _ends(federation, sites))]
    federation.one(
        label_site, Request(task="fuse", sums=totals, sealed=absent, screening=screening, prevalence=prevalence)
    )


def send_fused_logits(federation: Federation, sites: Sites, fusion_weights: bytes) -> None:
    """In joint training, the label site tells each site what the fusion makes of their patients."""
    ends = _ends(federation, sites)
    request = Request(task="fused_logits", block=FUSION, weights=fusion_weights)
    sealed = federation.one(federation.charter.label_site.name, request, partial(_check_ends, ends)).sealed
    _relay(federation, "distil", [end for end in sealed if (end.site, end.block) in ends], "")


def screen(
    federation: Federation, sites: Sites, members: Sequence[str], screening: str, prevalence: float | None
) -> None:
    present = {block: list(own) for block, own in sites.items()}
    match(federation, present, screening)
    send_evidence(federation, present, {}, screening, prevalence)
    federation.replies(federation.ask(members, Request(task="finish", screening=screening)), need=0)


def _relay(
    federation: Federation, task: str, sealed: Sequence[Sealed], screening: str, check: Take | None = None
) -> dict[str, dict[str, Reply]]:
    asked = {
        block: federation.ask_each(
            {
                end.site: Request(task=task, block=block, screening=screening, sealed=[end])
                for end in sealed
                if end.block == block
            }
        )
        for block in _study(federation).modalities
    }
    return {
        block: federation.replies(each, check=check, **_waiting(federation, each, screening))
        for block, each in asked.items()
    }


def _waiting(federation: Federation, asked: Asked, screening: str) -> dict[str, Any]:
    """A site's patients are nowhere else, so training waits for every site. A screening waits until its deadline."""
    if not screening:
        return {"need": len(asked.payloads)}
    if asked.task == "accept":
        return {"need": 0, "deadline": _FEATURE_DEADLINES * federation.deadline}
    return {"need": 0, "patient": True}


def _keep(sites: Sites, answered: Sites, task: str) -> None:
    if not any(answered.values()):
        raise Refused(f"The screening cannot go on: no site answered its step '{task}'.")
    for block, own in answered.items():
        sites[block][:] = own


def _ends(federation: Federation, sites: Sites) -> set[tuple[str, str]]:
    return {(site, block) for block in _study(federation).modalities for site in sites[block]}


def _check_ends(ends: Collection[tuple[str, str]], _: str, reply: Reply) -> None:
    """A site with no message would drop out of the study, and its patients with it."""
    if set(ends) - {(end.site, end.block) for end in reply.sealed if end.box}:
        raise Refusal("It does not hold a sealed message for every site.")


def _check_answer(_: str, reply: Reply) -> None:
    if len(reply.sealed) != 1:
        raise Refusal("It does not hold one sealed message.")


def _study(federation: Federation) -> VerticalStudy:
    assert isinstance(federation.charter.study, VerticalStudy)
    return federation.charter.study
