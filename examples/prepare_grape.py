"""Turn GRAPE (Huang et al., Scientific Data, 2023) into a data folder for grape.yaml."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import typer

from fedward.data.table import Table, read_table, write_csv
from fedward.study.mapping import Mapping

KEYS = {"patient_id": "Subject Number", "eye": "Laterality"}
SECTORS = {"mean": "Mean", "superior": "S", "nasal": "N", "inferior": "I", "temporal": "T"}
FIELD = [f"VF {point}" for point in range(61)]


def sheet(source: Path, name: str, columns: dict[str, str]) -> Table:
    mapping = Mapping(sheet=name, header_rows=2, columns=KEYS | columns)
    return read_table(source / "VF and clinical information.xlsx", mapping, required=[*KEYS, *columns])


def main(source: Path, out: Path) -> None:
    rnfl = {name: f"OCT RNFL thickness {sector}" for name, sector in SECTORS.items()}
    baseline = sheet(source, "Baseline", rnfl | {"path": "Corresponding CFP"})
    visits = sheet(source, "Follow-up", {"time": "Interval Years", "iop": "IOP"})
    eyes = baseline.frame[list(KEYS)].reset_index(drop=True)

    field = np.column_stack([baseline.numbers(point) for point in FIELD])
    # -1 marks the blind spot, where a column has nothing else, and otherwise a point that was not seen: 0 dB.
    severe = field[:, (field >= 0).any(axis=0)].clip(0).mean(axis=1) < 20
    write_csv(eyes.assign(label=severe.astype(int)), out / "labels.csv")
    write_csv(eyes.assign(**{name: baseline.numbers(name) for name in SECTORS}), out / "oct.csv")
    write_csv(visits.frame[[*KEYS, "time", "iop"]], out / "pressure.csv")

    names = baseline.text("path")
    taken = pd.Series([(source / "images" / name).is_file() for name in names])
    (out / "images").mkdir(exist_ok=True)
    for name in names[taken]:
        shutil.copyfile(source / "images" / name, out / "images" / name)
    write_csv(eyes.assign(path="images/" + names)[taken], out / "images.csv")
    baseline.problems.raise_any()


if __name__ == "__main__":
    typer.run(main)
