"""What reading a site's data turned up. All of it may name patients, so it stays at the site."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from fedward.errors import FedwardError

SHOWN_PER_KIND = 5


def quoted(value: str) -> str:
    return repr(value if len(value) <= 60 else value[:57] + "...") if value else "an empty cell"


def some(values: Iterable[str], most: int = 8) -> str:
    """The first few, quoted, and how many more there are."""
    values = list(values)
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(quoted, values[:most])) + more if values else "none"


@dataclass
class Findings:
    """Labelled figures in printing order, exclusions by reason, and remarks that stop nothing."""

    counts: dict[str, int | float | str] = field(default_factory=dict)
    exclusions: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # Every row that has a remark of its own. `notes` has only the first few of each kind.
    details: list[str] = field(default_factory=list)
    # For each file, the columns that were read.
    columns: dict[str, list[str]] = field(default_factory=dict)

    def add_columns(self, file: str, columns: Iterable[str]) -> None:
        """The sheets of one workbook share an entry."""
        self.columns[file] = list(dict.fromkeys([*self.columns.get(file, ()), *columns]))


class Problems:
    """Gathers what makes data unusable, so that one error lists all of it."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, line: str) -> None:
        if line not in self.lines:
            self.lines.append(line)

    def add_many(self, lines: Iterable[str], count: int) -> None:
        """The first few of `count` problems of one kind."""
        shown = list(islice(lines, SHOWN_PER_KIND))
        if count > len(shown):
            shown[-1] += f"\n  ... and {count - len(shown):,} more like it."
        for line in shown:
            self.add(line)

    def raise_any(self) -> None:
        if self.lines:
            raise FedwardError("\n".join(self.lines))
