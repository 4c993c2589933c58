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
        _refuse_password(self.url)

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
    if isinstance(given, Database):
        return given
    _refuse_password(text := os.fspath(given))
    return Database(text) if re.match(_URL, text) else Path(text)


def _refuse_password(given: str) -> None:
    """Also in what is no URL, such as a JDBC or libpq string, since the error for a missing file would print it."""
    if re.search(r"://[^/:]*:.*@|(password|passwd|pwd)\s*(=|%3d)", given, re.IGNORECASE):
        raise FedwardError(
            "The data's address holds a password, which would be stored and printed. Write it as "
            f"postgresql://USER@HOST/DATABASE, and set the environment variable {PASSWORD_VARIABLE}."
        )
