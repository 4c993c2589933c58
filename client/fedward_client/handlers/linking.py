"""A site's blinded lists, and whom the label site finds in another's. Each site goes on using its own ids."""

import logging
from collections import Counter

import pandas as pd

from fedward.crypto.alignment import BlindList
from fedward.errors import Refusal
from fedward.inputs.identities import key_name
from fedward.inputs.linkage import queued_keys
from fedward.study.schema import LABELS
from fedward_client.run import SiteRun
from fedward_client.storage.patient_files import read_list, write_list

log = logging.getLogger("fedward")


def blind_list(run: SiteRun, screening: str, part: str, patients: list[str]) -> BlindList:
    """The list that was made for this alignment, or a new one of `patients`."""
    study, path = run.vertical(holding=part), run.stage(screening) / f"{part}.list"
    if not path.exists():
        keys: list[dict[str, str]]
        if part != LABELS and LABELS in run.approval.holds:  # it knows its own patients by their ids
            keys = [{} for _ in study.alignment.match_on]
        elif part == LABELS and screening:
            keys = queued_keys(study, pd.read_parquet(run.wanted_file(screening)))
        else:
            keys = run.source.match_keys(study, part) if study.alignment.match_on else []
        write_list(path, BlindList.of(patients, study.alignment.max_patients, keys))
    return read_list(path)


def shared_with(run: SiteRun, screening: str, site: str, block: str, answer: bytes) -> dict[str, int]:
    """At the label site: each of its patients whom `site` holds, and that patient's position in the site's list."""
    study, own = run.vertical(holding=LABELS), blind_list(run, screening, LABELS, [])
    match_on = study.alignment.match_on
    if not match_on:
        found = own.shared(answer)
    elif site == run.identity.name:
        wanted, held = set(own.ids), blind_list(run, screening, block, []).ids
        found = {id_: position for position, id_ in enumerate(held) if id_ is not None and id_ in wanted}
    else:
        links = own.links(answer)
        found, counts = {str(own.ids[link.mine]): link.theirs for link in links}, Counter(link.key for link in links)
        by_key = "; ".join(f"{counts[number]:,} by {key_name(key)}" for number, key in enumerate(match_on))
        log.info("%s: linked to %s at %s: %s.", study.name, block, site, by_key)
    if screening or len(found) >= study.alignment.min_shared:
        return found
    if match_on:
        raise Refusal(
            "The label site can link too few patients with {} (the study's alignment.min_shared). Compare how both "
            "sites write the columns of alignment.match_on, such as the order of dates and of names.",
            site,
        )
    raise Refusal(
        "The label site shares too few patients with {} (the study's alignment.min_shared). Ids must match exactly: "
        "compare their format at both sites, such as prefixes, leading zeros and case. Sites that share no id can set "
        "alignment.match_on.",
        site,
    )
