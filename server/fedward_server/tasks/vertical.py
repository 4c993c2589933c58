"""The server's part in alignment, evidence and screening. It passes on what it cannot read."""

import logging
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from fedward.errors import Refusal
from fedward.privacy.disclosures import evidence_sums
from fedward.study.schema import FUSION, VerticalStudy
from fedward.study.task import TRAIN, task_of
from fedward.training.fusion import sent_width
from fedward_proto.payloads_pb2 import Reply, Request, Sealed
from fedward_server.federation import Federation, Take

Sites = Mapping[str, Sequence[str]]  # by block

log = logging.getLogger("fedward")


def match(federation: Federation, sites: Sites, screening: str = "") -> Sequence[Sealed]:
    """Private set intersection between the label site and each other site, which then computes its features.

    The label site sees how many samples each can use. In training it then gives their labels, which are returned.
    """
    log.info("Aligning patients.")
    ends = {(site, block) for block in _study(federation).modalities for site in sites[block]}

    def from_label_site(task: str, sealed: Sequence[Sealed] = (), *, answered: bool = True) -> list[Sealed]:
        request = Request(task=task, screening=screening, sealed=sealed)
        reply = federation.one(
            federation.charter.label_site.name, request, partial(_check_ends, ends if answered else ())
        )
        return [end for end in reply.sealed if (end.site, end.block) in ends]

    def from_sites(task: str, sealed: Sequence[Sealed]) -> list[Sealed]:
        return [
            Sealed(site=site, block=block, box=reply.sealed[0].box)
            for block, replies in _relay(federation, task, sealed, screening, _check_answer).items()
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
    length, totals = study.alignment.max_samples * sent_width(study), {}
    names = evidence_sums(study, task_of(federation.run_id))
    for task in dict.fromkeys(task for task, _ in names):
        asked = {
            block: federation.ask(
                sites[block], Request(task=task, block=block, weights=weights.get(block), key=key, screening=screening)
            )
            for block in study.modalities
        }
        for block in asked:
            totals[names[task, block]] = federation.add(asked[block], length=length, need=len(sites[block]))[0]
    federation.one(label_site, Request(task="fuse", sums=totals, screening=screening, prevalence=prevalence))


def send_fused_logits(federation: Federation, sites: Sites, fusion_weights: bytes) -> None:
    """In joint training, the label site tells each site what the fusion makes of their patients."""
    ends = {(site, block) for block in _study(federation).modalities for site in sites[block]}
    request = Request(task="fused_logits", block=FUSION, weights=fusion_weights)
    sealed = federation.one(federation.charter.label_site.name, request, partial(_check_ends, ends)).sealed
    _relay(federation, "distil", [end for end in sealed if (end.site, end.block) in ends], "")


def screen(
    federation: Federation, sites: Sites, members: Sequence[str], screening: str, prevalence: float | None
) -> None:
    match(federation, sites, screening)
    send_evidence(federation, sites, {}, screening, prevalence)
    federation.replies(federation.ask(members, Request(task="finish", screening=screening)), need=0)


def _relay(
    federation: Federation, task: str, sealed: Sequence[Sealed], screening: str, check: Take | None = None
) -> dict[str, dict[str, Reply]]:
    """A site's patients are nowhere else, so these steps wait for every site."""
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
    return {block: federation.replies(each, need=len(each.payloads), check=check) for block, each in asked.items()}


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
