"""Where a site's data is: a file or a folder, a database, or DataFrames in memory."""

import os
import re
from collections import abc
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

from fedward.errors import FedwardError

PASSWORD_VARIABLE = "FEDWARD_DB_PASSWORD"
_URL = r"[A-Za-z][A-Za-z0-9+]+://"


@dataclass(frozen=True)
class Database:
    """A URL as SQLAlchemy writes it. It is stored and printed, so it never holds the password."""

    url: str

    def __post_init__(self) -> None:
        if re.match(rf"{_URL}[^/:]*:.*@|.*\?.*(password|passwd|pwd)(=|%3d)", self.url, re.IGNORECASE):
            raise FedwardError(
                "The database's URL holds a password, which would be stored and printed. "
                f"Leave it out, and set the environment variable {PASSWORD_VARIABLE}."
            )

    def __str__(self) -> str:
        return self.url

    def resolve(self) -> Self:
        """As `Path.resolve`: a URL means the same from every working directory."""
        return self


@dataclass(frozen=True)
class Frames:
    """DataFrames, by the names of their tables."""

    tables: abc.Mapping[str, Any]

    def __str__(self) -> str:
        return "The data"


Data: TypeAlias = Path | Database | Frames


def locate(given: str | os.PathLike[str] | Database) -> Path | Database:
    if isinstance(given, str) and re.match(_URL, given):
        return Database(given)
    return given if isinstance(given, Database) else Path(given)
