"""Joining a study: what the operator is shown, and what the site will then agree to."""

import difflib
import json
import logging
import math
import secrets
import tempfile
import textwrap
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from fedward.crypto import certificates
from fedward.enrolment.charter import Charter
from fedward.enrolment.kit import Kit
from fedward.enrolment.kit_signature import is_intact
from fedward.errors import FedwardError, Refusal, printable
from fedward.files import write_atomic
from fedward.inputs.check import Checked, check_data
from fedward.location import Database
from fedward.privacy.ledger import DEFAULT_CAP, DELTA, Run
from fedward.privacy.plan import Plan
from fedward.privacy.size_warning import expected_size
from fedward.privacy.statement import as_text, statement
from fedward.privacy.tasks import WORDS, check_task, plan_for, task_at, tasks_of
from fedward.study.mapping import Mapping
from fedward.study.schema import LABELS, VerticalStudy
from fedward.study.task import TRAIN, Task, prefix_of, task_of
from fedward_client.review import NEW_IDS, PATIENTS_LEFT, Question, Review, review
from fedward_client.storage.draws import Draws
from fedward_client.storage.folder import APPROVAL, Approval, SiteFolder
from fedward_client.storage.history import stop_if_behind
from fedward_client.storage.patient_files import tidy
from fedward_client.storage.register import Register

DEFAULT_DATASET = "patients"

log = logging.getLogger("fedward")


def ledger_run(approval: Approval, run_id: str, rounds: int | None, *, draw: str = "") -> Run:
    """A run as this site would be charged for it. Its noise comes from the approved study, never from the server.

    Ids may have changed since the last run, and the split with them. So no run counts on sharing another's split.
    """
    charter, plan = approval.charter, _plan(approval, task_of(run_id), rounds)
    labels = [replace(plan.labels, once=draw)] if plan.labels and LABELS in approval.holds else []
    return Run(
        id=run_id,
        study=charter.study.name,
        fingerprint=charter.fingerprint,
        approval=approval.id,
        dataset=approval.dataset,
        rounds=plan.rounds,
        split_key=run_id,
        prepaid=isinstance(charter.study, VerticalStudy),
        mechanisms=(*plan.mechanisms, *labels),
    )


def _plan(approval: Approval, task: Task, rounds: int | None = None) -> Plan:
    study = approval.charter.study
    return plan_for(study, task_at(study, task, approval.kit.site), rounds)


def check_consent(folder: SiteFolder, approval: Approval, task: Task) -> None:
    if task not in approval.tasks:
        raise Refusal("This site has not approved this task. Its operator can, with `fedward-client join --task`.")
    if folder.runs_left(approval, task) < 1:
        raise Refusal("This site has approved no further run. Its operator can, with `fedward-client join`.")


def draw_for(folder: SiteFolder, approval: Approval, checked: Checked) -> str:
    """The draw of randomised labels that a label site's next run would use."""
    if isinstance(study := approval.charter.study, VerticalStudy) and checked.labels is not None:
        return Draws(folder).choose(study, checked.labels)
    return ""


def reviewed(folder: SiteFolder, approval: Approval, checked: Checked, *, screening: bool = False) -> Review:
    """The export may have been replaced since the operator saw it."""
    found, name = review(folder, approval, checked, screening=screening), approval.charter.study.name
    for note in found.notes:
        log.info("%s: %s", name, note)
    if questions := found.unanswered(approval.confirmed):
        log.error("%s: the request is refused. %s", name, to_confirm(questions))
        raise Refusal(
            "This site's data is not as it was approved. Its operator can see why with `fedward-client check`."
        )
    folder.ledger.set_overlap(approval.dataset, found.overlaps, shared=True)
    return found


def to_confirm(questions: Sequence[Question]) -> str:
    lines = [
        f"  - {question.text}\n    If that is as it should be: --confirm {question.name}" for question in questions
    ]
    return "\n".join(["Correct the data or its mapping, or confirm each of these with `fedward-client join`:", *lines])


def _record_earlier_exports(folder: SiteFolder) -> None:
    """A ledger of version 1 does not know its patients, but the exports that its approvals name may still be there."""
    register = Register(folder)
    for name in set(folder.studies()) - {export.study for export in register.exports()}:
        with suppress(FedwardError, OSError):
            patients = (approval := folder.approval(name)).read(quick=True).patients
            register.add_export(approval.dataset, name, "", register.as_exported(patients))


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
    cap: float | None  # if the operator gave one
    checked: Checked
    review: Review

    @classmethod
    def of(
        cls,
        folder: SiteFolder,
        kit_path: Path,
        data: Path | Database,
        mapping: Mapping | None,
        *,
        dataset: str | None = None,
        runs: int = 1,
        tasks: Sequence[str] = (),
        cap: float | None = None,
        screenings: int | None = None,
        samples: int | None = None,
        dates: int | None = None,
        other_patients: bool = False,
    ) -> "Proposal":
        """What is left out stays as it was last approved. At first, every task is approved."""
        stop_if_behind(folder)
        kit = open_kit(folder, kit_path)
        charter = Charter.parse(kit.charter, kit_path)
        name = charter.study.name
        before = folder.approval(name) if name in folder.studies() else None
        if before and not is_renewal(kit, of=before.kit) and is_renewal(before.kit, of=kit):
            kit = before.kit  # the file dates from before a renewal
        if cap is not None and not cap > 0:
            raise FedwardError("--cap must be a number above 0, or inf for no cap.")
        if mapping is None:
            mapping = (before.given_mapping or before.mapping) if before else Mapping()
        checked = check_data(charter.study, data, mapping, parts=charter.roster[kit.site].holds, allow_empty=True)
        fields = before.model_dump(include={"dataset", "screenings", "samples", "dates", "confirmed"}) if before else {}
        given = {"dataset": dataset, "screenings": screenings, "samples": samples, "dates": dates}
        fields |= {key: value for key, value in given.items() if value is not None}
        fields |= {"id": secrets.token_hex(8), "kit": kit, "data": data.resolve(), "runs": runs, "allow_exact": False}
        chosen = {check_task(charter.study, task) for task in tasks}
        if (
            not chosen
            and before
            and "tasks" in before.model_fields_set
            and before.tasks != tasks_of(before.charter.study)
        ):
            chosen = set(before.tasks) & set(tasks_of(charter.study))
        fields["tasks"] = [task for task in tasks_of(charter.study) if task in chosen or not chosen]
        fields |= {"mapping": checked.mapping, "given_mapping": mapping}
        approval = Approval.parse({"dataset": DEFAULT_DATASET} | fields, "join")
        _record_earlier_exports(folder)
        found = review(folder, approval, checked, other_patients=other_patients)
        proposal = cls(folder, kit_path, approval, cap, checked, found)
        if math.isfinite(proposal.limit) and any(
            not (m.bounded and (m.noise or m.pure_epsilon)) for run in proposal._runs() for m in run.mechanisms
        ):
            raise FedwardError(
                f"The study {name} has no bound on epsilon, so this site's policy refuses it. "
                "For data that needs no protection, join with --cap inf."
            )
        return proposal

    @property
    def limit(self) -> float:
        """The cap that will hold: the lowest of any data set with these patients."""
        caps = self.folder.ledger.caps()
        return min([self.own_cap, *(caps[name] for name in self.review.overlaps)])

    @property
    def own_cap(self) -> float:
        return self.cap or self.folder.ledger.caps().get(self.approval.dataset) or DEFAULT_CAP

    @property
    def questions(self) -> list[Question]:
        return self.review.unanswered(self.approval.confirmed)

    def _runs(self, draw: str = "") -> list[Run]:
        """One of each approved task."""
        return [ledger_run(self.approval, prefix_of(task), None, draw=draw) for task in self.approval.tasks]

    def terms(self) -> str:
        approval, charter, overlaps = self.approval, self.approval.charter, self.review.overlaps
        study, ledger = charter.study, self.folder.ledger
        draw = "" if any(q.name == NEW_IDS for q in self.questions) else draw_for(self.folder, approval, self.checked)
        runs, plans = self._runs(draw), {task: _plan(approval, task) for task in approval.tasks}
        spent, after, held = ledger.forecast(runs[0], self.limit, overlaps)
        lines = [
            f"Study         {study.name}: {printable(study.title)}",
            f"Intended use  {printable(study.intended_use)}",
            f"Fingerprint   {charter.fingerprint}",
            "              Compare it with the other sites by telephone or mail, not through the coordinator.",
            f"Server        {_server(approval)}. This site only dials out.",
            f"Data          {approval.data}" + (f" ({', '.join(approval.holds)})" if approval.holds else ""),
            *(f"Columns read  {file}: {printable(', '.join(read))}" for file, read in self.checked.columns.items()),
            f"Runs          {approval.runs} of each task below (--runs, --task)",
        ]
        for task, plan in plans.items():
            words = WORDS[task] + (f", in at most {study.training.max_rounds} rounds" if task == TRAIN else "")
            if task != plan.task:
                words = "other sites train a model, and every patient of this one tests it"
            cost = f"epsilon {plan.epsilon():.2f}" if math.isfinite(plan.epsilon()) else "no bound on epsilon"
            lines.append(f"  {task:<12}{cost}: {words}")
        if approval.holds and LABELS not in approval.holds:
            lines.append(
                f"Evidence      For at most {approval.samples} samples of a patient (--samples): at {approval.dates} "
                f"dates in a run (--dates), and at one date in each of at most {approval.screenings} screenings a year "
                "(--screenings)"
            )
        lines.append(
            f"Data set      {approval.dataset}: epsilon {spent:.2f} spent, {after:.2f} after one run, "
            f"cap {self.limit:g} (delta {DELTA:g})"
        )
        if held > after + 0.005:
            lines.append(f"              Against the cap, sampling and randomised labels make that {held:.2f}.")
        if held > self.limit:
            lines.append("              That is over the cap: the run will be refused.")
        if len(runs) > 1 and math.isfinite(after):
            every = replace(runs[0], mechanisms=tuple(m for run in runs for m in run.mechanisms))
            _, total, charged = ledger.forecast(every, self.limit, overlaps)
            over = " A run that would pass the cap is refused." if charged > self.limit else ""
            lines.append(f"              After one run of each task, epsilon is {total:.2f}.{over}")
        if self.limit < self.own_cap:
            lines.append(
                "              That cap is another data set's. To raise it, join with that --dataset and --cap."
            )
        lines += [f"              {note}" for note in self.review.notes]
        lines += [
            "",
            "Roster",
            *(f"  {name:<24}{m.signing_key[:16]}  {', '.join(m.holds)}".rstrip() for name, m in charter.roster.items()),
        ]
        for task, plan in plans.items():
            lines += ["", f"Task: {task}", as_text(statement(study, plan))]
        if TRAIN in plans and (warning := self.size_warning()):
            lines += ["", textwrap.fill(warning, 120)]
        if changes := self.changes():
            lines += ["", "Changed since this site last approved it:", *changes]
        return "\n".join(lines)

    def size_warning(self) -> str:
        """This site's own count is shown here, and goes nowhere."""
        charter, labels, holds = self.approval.charter, self.checked.labels, self.approval.holds
        own = len(self.checked.patients) if labels is None else labels["patient_id"].nunique()
        sharing = len(charter.sites_of(holds[0])) if labels is None else len(charter.sites_of(charter.last_block))
        return expected_size(charter.study, sharing, own)

    def changes(self) -> list[str]:
        name = self.approval.charter.study.name
        if name not in self.folder.studies():
            return []
        before, now = (_as_lines(approval) for approval in (self.folder.approval(name), self.approval))
        return [f"  {line}" for line in list(difflib.unified_diff(before, now, n=0, lineterm=""))[2:] if line[0] != "@"]

    def relies_on_others(self) -> bool:
        return self.approval.charter.study.privacy.noise == "shared"

    def accept(self, *, allow_exact: bool, allow_shared_noise: bool = False, confirm: Collection[str] = ()) -> Path:
        """Record the approval, and return the sheet for the people who sign it. `confirm` names questions."""
        if unanswered := self.review.unanswered([*self.approval.confirmed, *confirm]):
            raise FedwardError(f"Nothing was approved. {to_confirm(unanswered)}")
        if self.relies_on_others() and not allow_shared_noise:
            raise FedwardError(
                "This study shares its noise among the sites, so this site's promise would rest on others. "
                "Nothing was approved. To accept that, join with --allow-shared-noise."
            )
        remembered = tuple(question.remembered for question in self.review.questions if question.remembered)
        folder = self.folder
        approval = self.approval.model_copy(update={"allow_exact": allow_exact, "confirmed": remembered})
        name, terms = approval.charter.study.name, self.terms()
        with tempfile.TemporaryDirectory(dir=folder.path) as scratch:  # a bad kit replaces no approved file
            approval.kit.unpack_assets(self.kit_path, Path(scratch))
            folder.assets(name).mkdir(parents=True, exist_ok=True)
            for asset in approval.charter.assets:
                Path(scratch, asset).replace(folder.assets(name) / asset)
        under_way = folder.under_way(name)
        if not under_way or under_way.fingerprint != approval.charter.fingerprint:
            folder.ledger.close_study(name)
        tidy(folder, name)
        asked = {question.name for question in self.review.questions}
        if NEW_IDS in confirm and asked & {NEW_IDS, PATIENTS_LEFT} and LABELS in approval.holds:
            Draws(folder).retire(approval.charter.study)
        folder.ledger.set_overlap(approval.dataset, self.review.separate, shared=False)
        folder.ledger.set_overlap(approval.dataset, self.review.overlaps, shared=True)
        folder.ledger.set_cap(approval.dataset, self.own_cap)
        folder.ledger.record(APPROVAL, study=name)
        folder.approve(approval)
        Register(folder).add_export(approval.dataset, name, "", self.review.patients)
        for question in self.review.questions:
            terms += f"\n\nConfirmed by the operator: {question.text}"
        tasks = ", ".join(approval.tasks)
        folder.ledger.log("", f"approved {approval.runs} run(s) of {name}, {approval.charter.fingerprint}: {tasks}")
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
    others |= {"mapping": (approval.given_mapping or approval.mapping).model_dump(mode="json", exclude_defaults=True)}
    others |= approval.model_dump(include={"tasks", "screenings", "samples", "dates"})
    return walk("", charter.study.model_dump(mode="json") | others)
