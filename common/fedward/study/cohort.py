"""The part of a horizontal study that turns a visit table into labelled windows."""

from typing import NamedTuple

from pydantic import Field

from fedward.study.settings import Settings


class Input(NamedTuple):
    """One column of a window. PGD moves only the continuous ones."""

    name: str
    continuous: bool


class Cohort(Settings):
    window: int = Field(12, ge=1, le=64)

    def inputs(self) -> list[Input]:
        raise NotImplementedError

    def label_rule(self) -> str:
        raise NotImplementedError
