"""A folder of DICOM files, as a PACS exports it, as the table of an image modality."""

import os
from collections import defaultdict
from pathlib import Path

import pandas as pd

from fedward.errors import FedwardError
from fedward.inputs.photographs import decoding, is_dicom, locate
from fedward.inputs.reader import Unusable
from fedward.study.pictures import Pictures

MAX_FILES = 1_000_000
_DATES = ("AcquisitionDateTime", "AcquisitionDate", "ContentDate", "SeriesDate", "StudyDate")
_SHOWN = 3


def list_folder(data: Path, folder: Path, sample_key: str | None, pictures: Pictures) -> tuple[pd.DataFrame, list[str]]:
    """A row for each picture at any depth of `folder`, and a note for each kind of file that gives none.

    The columns are patient_id, path (from `data`), date and the sample key, which is R or L.
    """
    if not pictures.patient_tag:
        raise FedwardError(f"{folder} has no table, so the mapping's pictures.patient_tag must name a tag.")
    rows, seen, left_out = [], set[str](), defaultdict[str, list[str]](list)
    for path in _files(data, folder):
        try:
            instance, row = _row(locate(data, path), sample_key, pictures)
            if instance and (identity := f"{instance} {row}") in seen:
                raise Unusable("the file is a copy of another")
            if instance:
                seen.add(identity)
            rows.append(row | {"path": path})
        except Unusable as problem:
            left_out[str(problem)].append(path)
    notes = [
        f"{folder}: left out {len(paths):,} file(s), such as {', '.join(map(repr, paths[:_SHOWN]))}: {reason}."
        for reason, paths in left_out.items()
    ]
    if not rows:
        raise FedwardError("\n".join([f"{folder} has no DICOM picture of a patient, and no table beside it.", *notes]))
    return pd.DataFrame(rows, dtype="str"), notes


def _files(data: Path, folder: Path) -> list[str]:
    def refuse(error: OSError) -> None:
        raise FedwardError(f"{error.filename} cannot be listed ({error.strerror}).")

    found: list[str] = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        links = [name for name in folders if Path(parent, name).is_symlink()]  # not followed, but told of
        found += [Path(os.path.relpath(Path(parent, name), data)).as_posix() for name in (*names, *links)]
        if len(found) > MAX_FILES:
            raise FedwardError(f"{folder} has more than the limit of {MAX_FILES:,} files.")
    return sorted(found)


def _row(path: Path, sample_key: str | None, pictures: Pictures) -> tuple[str, dict[str, str]]:
    """The file's SOPInstanceUID, and its cells."""
    from fedward.inputs import dicom

    with decoding(), path.open("rb") as file:
        if not is_dicom(file.read(132)):
            raise Unusable("the file is not DICOM")
        file.seek(0)
        header = dicom.read(file, with_pixels=False)
        if "Rows" not in header:
            raise Unusable("the DICOM file holds no picture")
        if not (ids := dicom.patient_ids(header, pictures)):
            raise Unusable(f"the DICOM file has no id in {pictures.patient_tag}")
        day = next((day for tag in _DATES for day in dicom.values_of(header, tag) if day), "").replace(".", "")
        row = {"patient_id": ids[0], "date": day and f"{day[:4]}-{day[4:6]}-{day[6:8]}"}
        if sample_key:
            if (side := dicom.side(header)) not in ("R", "L"):
                raise Unusable(f"the DICOM file is of neither the right nor the left, so it has no {sample_key}")
            row[sample_key] = side
        return str(header.get("SOPInstanceUID", "")), row
