"""Turn ds_whole.csv of Kim, Cho and Oh (PLoS ONE, 2017) into a data folder for kim2017.yaml."""

from pathlib import Path

import typer

from fedward.data.table import read_table, write_csv
from fedward.study.mapping import Mapping

HEADERS = {"label": "glaucoma", "pressure": "ocular_pressure", "cornea": "cornea_thickness", "rnfl": "RNFL4.mean"}
TABLES = {
    "labels": ["label"],
    "clinical": ["age", "pressure", "cornea"],
    "field": ["md", "psd", "ght"],
    "oct": ["rnfl"],
}


def main(source: Path, out: Path) -> None:
    needed = ["RL", *(column for columns in TABLES.values() for column in columns)]
    table = read_table(source / "ds_whole.csv", Mapping(columns=HEADERS), required=needed)
    table.problems.raise_any()
    rows = table.frame
    # The file has no ids. Consecutive rows of one age are one patient, who must not end up in two splits.
    patient = (rows["age"] != rows["age"].shift()).cumsum()
    rows["patient_id"] = patient.map("K{:03d}".format)
    rows["examination"] = rows["RL"] + (rows.groupby([patient, "RL"]).cumcount() + 1).astype(str)
    for name, columns in TABLES.items():
        write_csv(rows[["patient_id", "examination", *columns]], out / f"{name}.csv")


if __name__ == "__main__":
    typer.run(main)
