"""Matching a table's headers to the study's names."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

_OTHER_NAMES = {
    "patient_id": ("id", "patient", "subject", "subject id", "subject number", "record id", "pid", "mrn"),
    "visit_date": ("date", "visit", "exam date", "assessment date"),
    "relapse_date": ("date", "onset", "onset date"),
    "start_date": ("start", "from", "begin"),
    "stop_date": ("stop", "to", "end", "end date"),
    "date": ("exam date", "visit date", "test date", "scan date", "study date"),
    "eye": ("laterality", "side"),
    "sex": ("gender",),
    "dmt": ("drug", "therapy", "treatment"),
}
# A hyphen that joins two words or stands between spaces is no minus sign.
_HYPHEN = r"(?<=[^\W_])-(?=[^\W_])|(?<=\s)-(?=\s)"
_PUNCTUATION = r"(?:[^\w+\-%#<>=\u00b1\u2264\u2265\u2032]|_)+"


@lru_cache(4096)
def fold(text: str) -> str:
    """A name without its case, spacing and punctuation. CD4+, CD4- and CD4% stay apart, as do V1.1 and V11."""
    text = re.sub("[\u2010-\u2015\u2212]", "-", unicodedata.normalize("NFKC", text).casefold())
    spaced = re.sub(_PUNCTUATION, " ", re.sub(_HYPHEN, " ", text))
    return re.sub(r"(?<!\d) | (?!\d)", "", spaced)


def match(wanted: Iterable[str], names: Sequence[str]) -> dict[str, list[int]]:
    """The places of each wanted header. An exact name wins, and then belongs to no other."""
    exact = {header: [at for at, name in enumerate(names) if name == header] for header in wanted}
    alike: dict[str, list[int]] = {}
    for at, name in enumerate(names):
        if name not in exact:
            alike.setdefault(fold(name), []).append(at)
    return {header: places or alike.get(fold(header), []) for header, places in exact.items()}


def suggest(absent: Iterable[str], headers: Iterable[str]) -> dict[str, str]:
    """For each absent column, the likeliest unused header. A suggestion is never applied unasked."""
    unused = list(headers)
    pairs = [(_likeness(name, header), name, header) for name in absent for header in unused]
    chosen: dict[str, str] = {}
    for likeness, name, header in sorted(pairs, key=lambda pair: -pair[0]):
        if likeness >= 0.7 and name not in chosen and header not in chosen.values():
            chosen[name] = header
    return chosen


def _likeness(name: str, header: str) -> float:
    known, given = [fold(other) for other in (name, *_OTHER_NAMES.get(name, ()))], fold(header)
    # A short name is close to too many others: it must be the header's first word.
    first_word = fold(re.split(r"[\W_]", header)[0])
    begins = any(given.startswith(other) if len(other) > 3 else first_word == other for other in known)
    ratios = (
        difflib.SequenceMatcher(None, other, given).ratio() for other in known if len(other) > 3 or other == given
    )
    return max([0.7 if begins else 0.0, *ratios])
