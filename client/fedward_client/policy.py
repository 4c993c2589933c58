"""Joining a study: what the operator is shown, and what the site will then agree to."""

import difflib
import json
import math
import secrets
import tempfile
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from fedward.crypto import certificates
from fedward.data.check import Checked, check_data
from fedward.errors import FedwardError, printable
from fedward.files import write_atomic
from fedward.privacy.ledger import DEFAULT_CAP, DELTA, Run
from fedward.privacy.plan import make_plan
from fedward.privacy.statement import as_text, statement
from fedward.study.charter import Charter
from fedward.study.kit import Kit
from fedward.study.kit_signature import is_intact
from fedward.study.mapping import Mapping
from fedward.study.schema import LABELS, VerticalStudy
from fedward_client.folder import Approval, SiteFolder

DEFAULT_DATASET = "patients"


def ledger_run(approval: Approval, run_id: str, rounds: int | None) -> Run:
    """A run as this site would be charged for it. Its noise comes from the approved study, never from the server."""
    charter = approval.charter
    plan, vertical = make_plan(charter.study, rounds), isinstance(charter.study, VerticalStudy)
    splitter = charter.label_site if vertical else charter.roster[approval.kit.site]
    return Run(
        id=run_id,
        study=charter.study.name,
        fingerprint=charter.fingerprint,
        approval=approval.id,
        dataset=approval.dataset,
        rounds=plan.rounds,
        split_key=splitter.signing_key,
        prepaid=vertical,
        mechanisms=plan.charges(holds_labels=LABELS in approval.holds),
    )


def open_kit(folder: SiteFolder, path: Path) -> Kit:
    """A kit that is for this site, and whose roster holds this site's true keys."""
    kit, own = Kit.read(path), folder.identity.member()
    if kit.site != own.name:
        raise FedwardError(f"{path} is the kit of {kit.site}, and this site is {own.name}.")
    listed = Charter.parse(kit.charter, path).roster.get(own.name)
    if (
        not listed
        or listed.model_copy(update={"holds": ()}) != own
        or not certificates.is_for(kit.certificate, folder.tls_key)
    ):
        raise FedwardError(f"{path} was made for other keys than this site's. Send {folder.request} again.")
    if not is_intact(kit):
        raise FedwardError(f"{path} was changed after the coordinator made it. Ask for it again.")
    return kit


def is_renewal(kit: Kit, of: Kit) -> bool:
    """The two differ in nothing but the certificate, and `kit` does not have the older one."""
    new, old = (certificates.parse(each.certificate).not_valid_before_utc for each in (kit, of))
    return new >= old and of == kit.model_copy(update={"certificate": of.certificate, "signature": of.signature})


@dataclass(frozen=True)
class Proposal:
    """A study that is ready to be approved. Nothing is written until `accept`."""

    folder: SiteFolder
    kit_path: Path
    approval: Approval
    cap: float
    checked: Checked

    @classmethod
    def of(
        cls,
        folder: SiteFolder,
        kit_path: Path,
        data: Path,
        mapping: Mapping,
        *,
        dataset: str | None = None,
        runs: int = 1,
        cap: float | None = None,
    ) -> "Proposal":
        kit = open_kit(folder, kit_path)
        charter = Charter.parse(kit.charter, kit_path)
        name = charter.study.name
        before = folder.approval(name) if name in folder.studies() else None
        if before and not is_renewal(kit, of=before.kit) and is_renewal(before.kit, of=kit):
            kit = before.kit  # the file dates from before a renewal
        dataset = dataset or (before.dataset if before else DEFAULT_DATASET)
        cap = folder.ledger.caps().get(dataset, DEFAULT_CAP) if cap is None else cap
        if not cap > 0:
            raise FedwardError("--cap must be a number above 0, or inf for no cap.")
        checked = check_data(charter.study, data, mapping, parts=charter.roster[kit.site].holds, allow_empty=True)
        fields = {"id": secrets.token_hex(8), "kit": kit, "data": data.resolve(), "mapping": checked.mapping}
        approval = Approval.parse(fields | {"dataset": dataset, "runs": runs, "allow_exact": False}, "join")
        if math.isfinite(cap) and any(
            not (m.bounded and (m.noise or m.pure_epsilon)) for m in ledger_run(approval, "", None).mechanisms
        ):
            raise FedwardError(
                f"The study {name} has no bound on epsilon, so this site's policy refuses it. "
                "For data that needs no protection, join with --cap inf."
            )
        return cls(folder, kit_path, approval, cap, checked)

    def terms(self) -> str:
        approval, charter = self.approval, self.approval.charter
        study, ledger = charter.study, self.folder.ledger
        after = ledger.cost_with(ledger_run(approval, "", None))
        lines = [
            f"Study         {study.name}: {printable(study.title)}",
            f"Intended use  {printable(study.intended_use)}",
            f"Fingerprint   {charter.fingerprint}",
            "              Compare it with the other sites by telephone or mail, not through the coordinator.",
            f"Server        {_server(approval)}. This site only dials out.",
            f"Data          {approval.data}" + f" ({', '.join(approval.holds)})" * bool(approval.holds),
            f"Runs          {approval.runs}, of at most {study.training.max_rounds} rounds each",
            f"Data set      {approval.dataset}: epsilon {ledger.spent(approval.dataset):.2f} spent, {after:.2f} after "
            f"one run, cap {self.cap:g} (delta {DELTA:g})",
            *["              That is over the cap: the run will be refused."] * (after > self.cap),
            "",
            "Roster",
            *(f"  {name:<24}{m.signing_key[:16]}  {', '.join(m.holds)}".rstrip() for name, m in charter.roster.items()),
            "",
            as_text(statement(study, make_plan(study))),
        ]
        if changes := self.changes():
            lines += ["", "Changed since this site last approved it:", *changes]
        return "\n".join(lines)

    def changes(self) -> list[str]:
        name = self.approval.charter.study.name
        if name not in self.folder.studies():
            return []
        before, now = (_as_lines(approval) for approval in (self.folder.approval(name), self.approval))
        return [f"  {line}" for line in list(difflib.unified_diff(before, now, n=0, lineterm=""))[2:] if line[0] != "@"]

    def relies_on_others(self) -> bool:
        return self.approval.charter.study.privacy.noise == "shared"

    def accept(self, *, allow_exact: bool, allow_shared_noise: bool = False) -> Path:
        """Record the approval, and return the sheet for the people who sign it."""
        if self.relies_on_others() and not allow_shared_noise:
            raise FedwardError(
                "This study shares its noise among the sites, so this site's promise would rest on others. "
                "Nothing was approved. To accept that, join with --allow-shared-noise."
            )
        folder, approval = self.folder, self.approval.model_copy(update={"allow_exact": allow_exact})
        name, terms = approval.charter.study.name, self.terms()
        with tempfile.TemporaryDirectory(dir=folder.path) as scratch:  # a bad kit replaces no approved file
            approval.kit.unpack_assets(self.kit_path, Path(scratch))
            folder.assets(name).mkdir(parents=True, exist_ok=True)
            for asset in approval.charter.assets:
                Path(scratch, asset).replace(folder.assets(name) / asset)
        under_way = folder.under_way(name)
        if not under_way or under_way.fingerprint != approval.charter.fingerprint:
            folder.ledger.close_study(name)
        folder.ledger.set_cap(approval.dataset, self.cap)
        folder.approve(approval)
        folder.ledger.log("", f"approved {approval.runs} run(s) of {name}, {approval.charter.fingerprint}")
        sheet = folder.of_study(name) / f"approval-{date.today()}-{approval.id[:6]}.txt"
        signatures = "".join(
            f"\n\n{role:<22}Name ____________________  Date __________  Signature ____________________"
            for role in ("Investigator", "Data protection", "IT")
        )
        write_atomic(
            sheet,
            f"Approval by {approval.kit.site} to take part in a fedward study\n"
            f"Research software, not a medical device.\n\n{terms}\n\n"
            f"Exact pooled test results and a cohort table, outside epsilon: {'allowed' if allow_exact else 'refused'}."
            f"{signatures}\n",
        )
        return sheet


def _server(approval: Approval) -> str:
    return f"{approval.kit.address}, authority {certificates.digest(approval.kit.authority)[:16]}"


def _as_lines(approval: Approval) -> list[str]:
    """One line a setting, with its dotted key."""

    def walk(key: str, value: object) -> list[str]:
        if isinstance(value, dict):
            return [line for name, part in value.items() for line in walk(f"{key}.{name}".lstrip("."), part)]
        return [printable(f"{key}: {json.dumps(value)}")]

    charter = approval.charter
    roster = {name: member.model_dump(exclude={"name"}) for name, member in charter.roster.items()}
    others = {"roster": roster, "assets": charter.assets, "server": _server(approval)}
    others |= {"data": str(approval.data), "data set": approval.dataset}
    return walk("", charter.study.model_dump(mode="json") | others)
