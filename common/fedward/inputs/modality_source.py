"""The tables of a study of modalities: which there can be, and whether they write their patients alike."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fedward.data.codes import is_in, loose_ids
from fedward.data.findings import Problems, some
from fedward.data.headers import fold
from fedward.data.origins import Origin
from fedward.data.sheet import Sheet
from fedward.data.source import Source
from fedward.data.spans import dates_of
from fedward.data.table import Table
from fedward.data.typed import Frame, open_frame
from fedward.errors import FedwardError
from fedward.location import Data, Frames
from fedward.study.cohort import PATIENT
from fedward.study.mapping import Mapping
from fedward.study.modalities import Modalities
from fedward.study.schema import LABELS

QUEUE = "queue"
# In a study that links patients by who they are, this table can hold their names and dates of birth.
PATIENTS = "patients"
_SIDES = ("laterality", "side", "eyeside")


class ModalitySource(Source):
    def __init__(self, study: Modalities, data: Data, mapping: Mapping) -> None:
        super().__init__(data, mapping, study.sample_key)
        self.study, alignment = study, getattr(study, "alignment", None)
        self.keys = [PATIENT, *([study.sample_key] if study.sample_key else [])]
        identity = alignment.columns() if alignment and getattr(alignment, "match_on", None) else []
        own = {LABELS: [*study.endpoint.columns(), *study.subgroups], QUEUE: []}
        own |= {name: modality.columns() for name, modality in study.modalities.items()}
        known = {name: [*self.keys, "date", *columns, *identity] for name, columns in own.items()}
        self.linked = bool(identity)
        if self.linked:
            known.setdefault(PATIENTS, [PATIENT, *identity])
        self.expect({name: [*columns, *dates_of(self.spans(name, columns))] for name, columns in known.items()})
        if unknown := [name for name in data.tables if name not in known] if isinstance(data, Frames) else []:
            raise FedwardError(f"The study reads no table '{unknown[0]}', only {some(known)}.")

    def find(self, name: str) -> Origin | None:
        """A folder of DICOM files stands in for the table of photographs."""
        return super().find(name) or (self.subfolder(name) if self._is_image(name) else None)

    def open(
        self, name: str, settings: Mapping, required: Sequence[str], optional: Sequence[str], problems: Problems
    ) -> Sheet:
        if self._is_image(name) and not self.folder:
            raise FedwardError(
                f"The photographs of '{name}' are read from a folder. Give the path of the data's folder."
            )
        if not (self._is_image(name) and self.folder and (folder := self._as_folder(name))):
            return super().open(name, settings, required, optional, problems)
        from fedward.inputs.pacs import list_folder

        listed, notes = list_folder(self.folder, folder, self.sample_key, settings.pictures)
        sheet = open_frame(Frame(str(folder), listed.rename(columns=settings.columns)), settings, problems)
        return replace(sheet, file=folder.name, notes=notes)

    def compare(self, name: str, table: Table, keys: pd.DataFrame) -> None:
        """Ids and sample keys must be written as in the labels or, without those, as in another modality's table."""
        others = [other for other in (LABELS, *self.study.modalities) if other != name and self.find(other)]
        if self.linked or not others:
            return
        other = min(others, key=lambda other: bool(self._as_folder(other)))
        with suppress(FedwardError):  # that table's own reading says why
            known = self.header(other, [PATIENT], self.known[other]).part(self.keys).load()
            ids = known.ids(PATIENT)
            table.compare(PATIENT, keys[PATIENT], ids, f"an id in {known.file}")
            if len(ids) and len(keys) and not is_in(keys[PATIENT], ids).any():
                table.note(f"none of its ids, such as {some(keys[PATIENT][:1], 1)}, is in {known.file}.")
            if (key := self.sample_key) and key in table and key in known:
                theirs, own = known.text(key), keys["sample"]
                table.compare(key, own, theirs, f"one in {known.file}")
                shared = own[is_in(keys[PATIENT], ids)]
                if len(shared) and not is_in(shared, theirs).any() and min(own.nunique(), theirs.nunique()) > 1:
                    table.problems.add(
                        f"{table.source} writes {key} as {some(own.unique())}, and {known.file} as "
                        f"{some(theirs.unique())}. Say which is which under `tables.{name}.codes.{key}` in the mapping."
                    )
                elif len(strange := shared[~is_in(shared, theirs)]):
                    table.note(
                        f"{len(strange):,} row(s) have a {key} that {known.file} never has: {some(strange.unique())}."
                    )

    def _is_image(self, name: str) -> bool:
        return name in self.study.modalities and self.study.modalities[name].kind == "image"

    def _as_folder(self, name: str) -> Path | None:
        return origin if isinstance(origin := self.find(name), Path) and origin.is_dir() else None


def check_keys(table: Table, keys: pd.DataFrame, key: str | None) -> None:
    """A table may lack the sample key or the date, but not merely because it calls them something else."""
    if key and key in table:
        written = keys["sample"].drop_duplicates()
        table.compare(key, keys["sample"], written[~loose_ids(written).duplicated()], "another row's")
    elif key and fold(table.suggestions.get(key, "")) in _SIDES and keys[PATIENT].duplicated().any():
        table.require([key])
    if "date" in table.suggestions:
        table.note(f"it has no column date, so its rows count as undated. {table.advice()}")
