"""A site's own steps in the tasks that train nothing: `describe` and `validate`. The gate makes their releases."""

import json
import logging
from collections.abc import Callable
from functools import partial

from fedward.files import write_atomic
from fedward.study.task import VALIDATE
from fedward.training.trained import Model
from fedward_client.adoption import ADOPTED, adopted
from fedward_client.gate import Gate
from fedward_client.handlers import runs
from fedward_client.policy import check_consent
from fedward_client.run import SiteRun
from fedward_proto.payloads_pb2 import Request

log = logging.getLogger("fedward")


def open_validation(run: SiteRun, request: Request, gate: Gate) -> None:
    """The model's settings are fixed with the run's data."""
    if not run.state():
        check_consent(run.folder, run.approval, VALIDATE)
        run.study = adopted(run.charter.study, request.summary)
        write_atomic(run.work / ADOPTED, request.summary)
    runs.open_run(run, request, gate)


def finish_description(run: SiteRun, request: Request, _: Gate) -> None:
    _finish(run, partial(_report_description, run, request))


def finish_validation(run: SiteRun, request: Request, _: Gate) -> None:
    _finish(run, partial(_report_validation, run, request))


def _finish(run: SiteRun, report: Callable[[], None]) -> None:
    """A report that cannot be made must not keep the per-patient files on the disk."""
    if run.state() != "finished":
        try:
            report()
        except OSError:
            raise
        except Exception:
            log.exception("%s: this site's own report could not be made.", run.study.name)
        run.ledger.finish(run.id)
    run.clear()


def _report_description(run: SiteRun, request: Request) -> None:
    from fedward.reports.own_description import write_own_description

    held = {query: run.samples(query.block, test=False) for query in run.descriptions()}
    for remark in write_own_description(run.results, run.study, json.loads(request.summary), run.identity.name, held):
        log.warning("%s: %s", run.study.name, remark)


def _report_validation(run: SiteRun, request: Request) -> None:
    from fedward.reports.validation import write_own_validation

    summary, block, own = json.loads(request.summary), run.charter.last_block, None
    if run.identity.name in run.charter.sites_of(block):
        blocks = {block: run.model(request)}
        model = Model.of_run(run.study, blocks, request.intercept, run.id, summary, run.work, {}, request.baseline)
        own = model, run.samples(block, test=True)
    write_own_validation(run.results, run.study, summary, run.identity.name, own)
