"""A site's steps in a vertical study: alignment and labels. The server can read neither.

The label site sends `offer`, `assign` and `review`. Each other site replies with `answer` and `accept`.
"""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd

from fedward.errors import Refusal
from fedward.files import dump_record, write_atomic
from fedward.outcomes import follow_up
from fedward.prediction import places
from fedward.privacy.disclosures import ASSIGNED
from fedward.privacy.noise import secure_generator
from fedward.privacy.split import positions
from fedward.samples import UNLABELLED, Samples
from fedward.study.schema import LABELS
from fedward.study.task import TRAIN
from fedward_client.bounds import within_bounds
from fedward_client.gate import Gate
from fedward_client.handlers.linking import blind_list, shared_with
from fedward_client.handlers.matching import (
    MATCHES,
    Match,
    in_words,
    keys_differ,
    refuse_poor_matches,
)
from fedward_client.policy import reviewed
from fedward_client.run import SiteRun
from fedward_client.storage import queue
from fedward_client.storage.patient_files import write_frame
from fedward_proto.payloads_pb2 import Request, Sealed

log = logging.getLogger("fedward")


def offer(run: SiteRun, request: Request, gate: Gate) -> None:
    study = run.vertical(holding=LABELS)
    patients = wanted_samples(run, request.screening)["patient_id"].unique().tolist()
    blinded = blind_list(run, request.screening, LABELS, patients).offer()
    for block in study.modalities:
        for site in run.charter.sites_of(block):
            gate.disclose(blinded, to=Sealed(site=site, block=block))


def answer(run: SiteRun, request: Request, gate: Gate) -> None:
    study, offered = run.vertical(holding=request.block), from_label_site(run, request, "offer")
    _review_again(run, request.screening)
    patients = run.source.keys(study, run.own_block(request.block))["patient_id"].unique().tolist()
    gate.disclose(blind_list(run, request.screening, request.block, patients).answer(offered))


def assign(run: SiteRun, request: Request, gate: Gate) -> None:
    study = run.vertical(holding=LABELS)
    wanted, shared = wanted_samples(run, request.screening), shared_patients(run, request)
    for end in request.sealed:
        rows, table = assigned_to(end, wanted, shared), np.zeros(study.alignment.max_samples, ASSIGNED)
        table["position"] = -1
        for column in ASSIGNED.names or ():
            table[column][: len(rows)] = rows[column].map(str.encode) if column == "sample" else rows[column]
        gate.disclose(table.tobytes(), to=end, about=rows)


def accept(run: SiteRun, request: Request, gate: Gate) -> None:
    study, block = run.vertical(holding=request.block), run.own_block(request.block)
    if not (path := run.stage(request.screening) / f"{block}.match").exists():
        table = np.frombuffer(from_label_site(run, request, "assign"), ASSIGNED)
        table = table[table["position"] >= 0]
        ids = blind_list(run, request.screening, block, []).ids
        assigned = pd.DataFrame({column: table[column] for column in ("slot", "test", "date")}).assign(
            patient_id=pd.array([ids[position] for position in table["position"]], "str"),
            sample=pd.array([key.decode() for key in table["sample"]], "str"),
            label=UNLABELLED,
        )
        assigned = assigned.dropna(subset="patient_id")  # withdrawn since the list was made
        wanted = within_bounds(run, assigned, request.screening)
        if withheld := len(assigned) - len(wanted):
            log.warning("%s: withheld %d sample(s), beyond this site's bounds.", study.name, withheld)
        samples = run.source.features(study, block, wanted)
        run.keep(block, with_places(samples, wanted), request.screening)
        write_frame(path.with_suffix(".parquet"), assigned)
        found = Match(
            len(samples), withheld, keys_differ(wanted, run.source.keys(study, block)), run.source.exported(block)
        )
        write_atomic(path, found.pack(), secret=True)
    gate.disclose(path.read_bytes(), about=pd.read_parquet(path.with_suffix(".parquet")))


def review(run: SiteRun, request: Request, gate: Gate) -> None:
    """The label site sees how many samples each site can use. In training, only then is anything spent."""
    study = run.vertical(holding=LABELS)
    wanted, shared = wanted_samples(run, request.screening), shared_patients(run, request)
    matches = []
    for end in request.sealed:
        rows, found = assigned_to(end, wanted, shared), Match.unpack(_from_site(run, request, "accept", end))
        counts = {"patients": rows["patient_id"].nunique(), "assigned": len(rows)}
        counts["at_several_sites"] = rows.loc[rows["several"], "patient_id"].nunique()
        matches.append({"site": end.site, "modality": end.block} | counts | found.as_json())
        log.info("%s: %s", study.name, in_words(matches[-1]))
    write_atomic(run.stage(request.screening) / MATCHES, dump_record("matches", {"matches": matches}), secret=True)
    if not request.screening:
        refuse_poor_matches(study, matches)
    if not request.screening and run.task == TRAIN:
        for end in request.sealed:
            # Were a patient to train at the first of several sites, removing that record would change two sites' sums.
            rows = assigned_to(end, wanted, shared).query("not test and not several")
            gate.disclose(rows["label"].to_numpy(np.int8), to=end, about=rows)


def label(run: SiteRun, request: Request, _: Gate) -> None:
    by_slot = np.frombuffer(from_label_site(run, request, "review"), np.int8)
    samples = Samples.load(run.samples_file(request.block))
    samples = replace(samples, label=by_slot[samples.keys["slot"]])
    if LABELS in run.approval.holds:  # follow-up never leaves the label site
        own = wanted_samples(run, "").set_index("slot").loc[samples.keys["slot"]]
        samples = replace(samples, follow_up=follow_up.of_labels(own))
    run.keep(request.block, samples)


def wanted_samples(run: SiteRun, screening: str) -> pd.DataFrame:
    """The label site's samples, each with its split and a random slot. They are fixed when they are first read."""
    study, path = run.vertical(holding=LABELS), run.wanted_file(screening)
    if not path.exists():
        if not screening:
            _review_again(run, screening)
        frame = queue.take(run.folder, study.name) if screening else run.source.labels(study)
        if len(frame) > study.alignment.max_samples:
            raise Refusal("This site has more samples than the study's alignment.max_samples.")
        frame["slot"] = secure_generator().permutation(study.alignment.max_samples)[: len(frame)]
        frame["test"] = positions(bytes.fromhex(run.identity.split_key), frame["patient_id"]) < study.split.test
        write_frame(path, frame)
    return pd.read_parquet(path)


def shared_patients(run: SiteRun, request: Request) -> pd.DataFrame:
    """Where each patient's modalities are. The evidence of a patient at `several` sites is the first one's."""
    study, path = run.vertical(holding=LABELS), run.stage(request.screening) / "shared.parquet"
    if not path.exists():
        ends = {(end.site, end.block): end for end in request.sealed}
        rows = []
        for site, block in ((s, b) for b in study.modalities for s in run.charter.sites_of(b) if (s, b) in ends):
            found = shared_with(
                run, request.screening, site, block, _from_site(run, request, "answer", ends[site, block])
            )
            rows += [(patient, block, site, position) for patient, position in found.items()]
        frame = pd.DataFrame(rows, columns=["patient_id", "block", "site", "position"]).astype({"patient_id": "str"})
        frame["several"] = frame.duplicated(["patient_id", "block"], keep=False)
        write_frame(path, frame.drop_duplicates(["patient_id", "block"]))
    return pd.read_parquet(path)


def assigned_to(end: Sealed, wanted: pd.DataFrame, shared: pd.DataFrame) -> pd.DataFrame:
    own = shared[(shared["site"] == end.site) & (shared["block"] == end.block)]
    return wanted.merge(own.assign(several=own.get("several", False)), on="patient_id")


def _review_again(run: SiteRun, screening: str) -> None:
    """Unlike a horizontal study, a vertical one reads the export after the run has opened, and in each screening."""
    if not run.rehearsal:
        reviewed(run.folder, run.approval, run.approval.read(quick=True), screening=bool(screening))


def with_places(samples: Samples, wanted: pd.DataFrame) -> Samples:
    found = wanted.iloc[places(samples.keys, wanted)]
    return replace(samples, keys=samples.keys.assign(slot=found["slot"].to_numpy(), test=found["test"].to_numpy()))


def from_label_site(run: SiteRun, request: Request, step: str) -> bytes:
    box = request.sealed[0].box if request.sealed else b""
    return run.identity.unseal(box, run.charter.label_site, run.purpose(step, request.screening, request.block))


def _from_site(run: SiteRun, request: Request, step: str, end: Sealed) -> bytes:
    if end.site not in run.charter.sites_of(end.block):
        raise Refusal("That site does not hold that modality in the approved roster.")
    return run.identity.unseal(end.box, run.charter.roster[end.site], run.purpose(step, request.screening, end.block))
