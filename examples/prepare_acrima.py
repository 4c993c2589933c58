"""Turn ACRIMA (Diaz-Pinto et al., BioMedical Engineering OnLine, 2019) into a data folder for acrima.yaml."""

import shutil
from pathlib import Path

import pandas as pd
import typer

from fedward.data.table import write_csv


def main(source: Path, out: Path) -> None:
    files = sorted(path for path in (source / "images").glob("*") if path.suffix.lower() == ".jpg")
    if not files:
        raise typer.BadParameter(f"{source / 'images'} holds no JPEG photographs.")
    (out / "images").mkdir(parents=True, exist_ok=True)
    rows = []
    for path in files:
        # A name such as Im310_g_ACRIMA.jpg holds the diagnosis, which only the label site may have.
        number, *rest = path.stem.split("_")
        rows.append((number, int("g" in rest), f"images/{number}.jpg"))
        shutil.copyfile(path, out / rows[-1][2])
    # There are no patient ids, so each photograph stands for a patient.
    frame = pd.DataFrame(rows, columns=["patient_id", "label", "path"])
    write_csv(frame[["patient_id", "label"]], out / "labels.csv")
    write_csv(frame[["patient_id", "path"]], out / "images.csv")


if __name__ == "__main__":
    typer.run(main)
