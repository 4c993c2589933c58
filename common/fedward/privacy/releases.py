"""The kinds of thing that can leave a site. A plan is a tuple of them, and the site's gate lets out nothing else."""

from dataclasses import dataclass
from typing import Literal

from fedward.privacy.queries import Query


@dataclass(frozen=True, kw_only=True)
class Release:
    """The answer to a request for `task` about `block`, or about any block if that is empty."""

    task: str
    block: str = ""
    # Its name in the ledger.
    name: str = ""
    # For the table of what leaves: what it is, and who can read it.
    what: str
    reader: str


@dataclass(frozen=True, kw_only=True)
class Noised(Release):
    """A sum over patients, inside epsilon. The plan's mechanism of this name gives its noise and its charge.

    Without a `query` it is a model's update, from the patients' gradients.
    """

    query: Query | None = None


@dataclass(frozen=True, kw_only=True)
class Unbounded(Release):
    """A step of a paper's recipe. No epsilon bounds it, so only a site with no cap takes part."""


@dataclass(frozen=True, kw_only=True)
class Disclosure(Release):
    """Something about patients that has no noise. It is named at `join`, bounded, recorded, and read by one party.

    sealed    `size` bytes, sealed to one site
    labels    a randomised label in each of `size` slots, sealed to one site
    evidence  a byte in each of `size` slots, encrypted to the label site
    sum       a vector that is added to the other sites' before anyone can read it
    """

    form: Literal["sealed", "labels", "evidence", "sum"]
    # Who may send it: the label site, a site with the modality of the request's block, or any that trains that block.
    sender: Literal["labels", "modality", "block"]
    size: int | None = None
    # Whether it is about known patients, whom the ledger then records.
    by_patient: bool = False
    # Whether a run gives it for one model only.
    one_model: bool = False
    # Whether it needs `join --allow-exact`.
    optional: bool = False
    # Which of the key holder's keys encrypts it, if it is not sealed.
    key: Literal["sums", "evidence"] = "sums"


@dataclass(frozen=True, kw_only=True)
class Relay(Release):
    """Keys, and what the server or other sites sent. It reads no patient."""
