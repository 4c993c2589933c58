"""A site's own way of writing its tables: column names, codes, units, dates, numbers and shapes."""

import time
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from fedward.files import write_atomic
from fedward.study.pictures import Pictures
from fedward.study.settings import Settings, read_yaml

# The day from which each program counts its dates.
DAY_ZERO = {"excel": "1899-12-30", "sas": "1960-01-01", "stata": "1960-01-01"}
# The keys that describe one table's shape, which no other table inherits.
SHAPE_KEYS = ("query", "rows", "long", "samples", "otherwise")
# The keys whose own keys are the study's columns.
COLUMN_KEYS = ("columns", "codes", "labels", "units", "date_format", "years_between", "days_between", "otherwise")


def _as_text(given: Any) -> Any:
    if isinstance(given, bool):
        raise ValueError("YAML reads yes, no, on, off, true and false as logic: put the word in quotes")
    return str(given) if isinstance(given, int | float) else given


def _as_meaning(given: Any) -> Any:
    return str(int(given)) if isinstance(given, bool) else _as_text(given)


def _as_list(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


def _whole_date(layout: str) -> str:
    day = (2003, 11, 25, 0, 0, 0, 1, 329, 0)
    if layout not in DAY_ZERO and time.strptime(time.strftime(layout, day), layout)[:3] != day[:3]:
        raise ValueError(f"'{layout}' must give a day, month and year, as %d.%m.%Y does, or be {', '.join(DAY_ZERO)}")
    return layout


# What stands in a cell. YAML hands over `99` as a number.
Text = Annotated[str, BeforeValidator(_as_text)]
Meaning = Annotated[str | None, BeforeValidator(_as_meaning)]
# `iso` reads only the dates that need no order.
DateOrder = Literal["dmy", "mdy", "ymd", "iso"]
DateFormat = Annotated[str, AfterValidator(_whole_date)]


class Long(Settings):
    """The headers of a table with one measurement a row."""

    name: Text
    value: Text
    unit: Text | None = None
    # The site's name for a measurement -> its column. By default, names are matched as headers are.
    names: dict[Text, Text] = Field(default_factory=dict)


class Mapping(Settings):
    # The study's name for a column -> the site's header.
    columns: dict[str, Text] = Field(default_factory=dict)
    # Column -> the site's code -> the study's value, or null for a missing one.
    codes: dict[str, dict[Text, Meaning]] = Field(default_factory=dict)
    # Column -> code -> its value label, as Stata and SPSS files carry them.
    labels: dict[str, dict[Text, Text]] = Field(default_factory=dict)
    # Further marks of a missing value, in every column but ids.
    missing: tuple[Text, ...] = ()
    # Column -> a unit that the study names, or the factor that gives the study's unit.
    units: dict[str, float | str] = Field(default_factory=dict)
    # Column -> the two date columns between which it is the time.
    years_between: dict[str, tuple[str, str]] = Field(default_factory=dict)
    days_between: dict[str, tuple[str, str]] = Field(default_factory=dict)
    date_order: DateOrder | None = None
    # For every date column, or by column.
    date_format: DateFormat | dict[str, DateFormat] | None = None
    decimal: Literal[".", ","] | None = None
    thousands: Literal[".", ",", " ", "'"] | None = None
    encoding: str = "utf-8"
    separator: str | None = Field(None, min_length=1, max_length=1)
    sheet: Text | None = None
    header_rows: int = Field(1, ge=1, le=3)
    # For an entry of `tables`: its file, relative to the data's folder.
    file: str | None = None
    query: str | None = None
    # Header -> the values of the rows to keep.
    rows: dict[Text, Annotated[tuple[Text, ...], BeforeValidator(_as_list)]] = Field(default_factory=dict)
    long: Long | None = None
    # Sample key -> the word that its headers begin or end with, or its header for each column.
    samples: dict[Text, Text | dict[str, Text]] = Field(default_factory=dict)
    # In a table of episodes: column -> its value outside every episode.
    otherwise: dict[str, Annotated[str, BeforeValidator(_as_meaning)]] = Field(default_factory=dict)
    pictures: Pictures = Pictures()
    tables: dict[str, "Mapping"] = Field(default_factory=dict)

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError(f"'{name}' is not a text encoding; try utf-8, cp1252 or utf-16") from None
        return name

    @model_validator(mode="after")
    def _tables_are_not_nested(self) -> Self:
        if nested := [name for name, entry in self.tables.items() if entry.tables]:
            raise ValueError(f"tables.{nested[0]} cannot have tables of its own")
        return self

    @property
    def stated_decimal(self) -> str | None:
        return self.decimal or {".": ",", ",": "."}.get(self.thousands or "")

    def by_column(self) -> dict[str, dict[str, Any]]:
        return {key: given for key in COLUMN_KEYS if isinstance(given := getattr(self, key), dict)}

    def entry(self, name: str) -> "Mapping":
        return self.tables.get(name, Mapping())

    def with_entry(self, name: str, changes: dict[str, Any]) -> "Mapping":
        return self.model_copy(update={"tables": self.tables | {name: self.entry(name).model_copy(update=changes)}})

    def for_table(self, name: str, *, main: bool = False) -> "Mapping":
        """What a table's entry in `tables` states, and otherwise the top level, whose shape is the `main` table's."""
        fields = self.model_dump(exclude={"tables", "file", *(() if main else SHAPE_KEYS)})
        for key, value in self.entry(name).model_dump(exclude_defaults=True).items():
            merged = isinstance(fields.get(key), dict) and isinstance(value, dict)
            fields[key] = fields[key] | value if merged else value
        return Mapping.model_validate(fields)


def load_mapping(path: Path | None) -> Mapping:
    return Mapping() if path is None else Mapping.parse(read_yaml(path), path)


def write_mapping(mapping: Mapping, path: Path) -> None:
    fields = mapping.model_dump(mode="json", exclude_defaults=True)
    write_atomic(path, yaml.safe_dump(fields, sort_keys=False, allow_unicode=True))
