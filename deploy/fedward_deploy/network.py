"""Enrol a server and sites whose folders are all on this machine, by the same steps as real ones take."""

import logging
import math
from pathlib import Path

from fedward.enrolment.kit import SiteRequest
from fedward.inputs.check import check_data
from fedward.location import Data
from fedward.study.mapping import Mapping
from fedward.study.schema import Study
from fedward_client.policy import Proposal
from fedward_client.storage.folder import SiteFolder
from fedward_deploy.partition import Layout, Shards
from fedward_server.folder import ServerFolder

log = logging.getLogger("fedward")


def enrol(
    server: ServerFolder, study: Study, shards: Shards, sites: Path, source: tuple[Data, Mapping], layout: Layout
) -> None:
    """Under the open policy sites have no cap and allow exact test results: their user has all the data.

    Unless a column gave the sites, they are skewed draws from `source`, and their event rates depart from the study's
    by construction. A real miscoding is then in the whole of `source`, so only its departures are told.
    """
    for name in shards:
        if not (sites / name / "identity.json").exists():
            SiteFolder.create(sites / name, name, split_key=layout.experiment_key)
    is_open = layout.policy == "open"
    if not is_open and study.privacy.noise == "shared":
        log.warning("The study shares its noise. A real site would have to accept that, with --allow-shared-noise.")
    folders, questions = {name: SiteFolder(sites / name) for name in shards}, []
    server.enrol(study, [SiteRequest.read(folder.request) for folder in folders.values()])
    for name, (data, mapping) in shards.items():
        kit, cap = server.kit(study.name, name), math.inf if is_open else None
        proposal = Proposal.of(folders[name], kit, data, mapping, dataset=study.name, cap=cap, other_patients=True)
        questions += [(name, question.text) for question in proposal.questions]
        confirmed = [question.name for question in proposal.questions]
        proposal.accept(allow_exact=is_open, allow_shared_noise=True, confirm=confirmed)
        if layout.experiment_key:
            folders[name].approve(folders[name].approval(study.name).model_copy(update={"keep_scores": True}))
        kit.unlink()  # each holds a copy of the backbones
    if questions and not layout.site_column:
        questions = [("The data", found.text) for found in check_data(study, *source, quick=True).departures]
    for name, text in questions:
        log.warning("%s: a real site would have to confirm this. %s", name, text)
