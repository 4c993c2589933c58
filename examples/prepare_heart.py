"""Turn the four hospitals of UCI's heart disease data (Janosi et al., 1988) into one table for heart.yaml.

It keeps the patients of FLamby's split (Ogier du Terrail et al., 2022), and says which side of that each is on.
"""

from pathlib import Path

import pandas as pd
import typer

from fedward.data.table import write_csv


def main(source: Path, out: Path) -> None:
    split, tables = pd.read_csv(source / "split.csv"), []
    for site, chosen in split.groupby("site"):
        table = pd.read_csv(source / f"processed.{site}.data", na_values="?")
        tables.append(chosen.join(table.set_axis(range(1, len(table) + 1)), on="row"))
    table = pd.concat(tables, ignore_index=True)
    table["patient_id"] = table["site"] + "-" + table["row"].astype(str)
    table["disease"] = (table["target"] > 0).astype(int)
    table["chol"] = table["chol"].replace(0, None)  # 0 stands for not measured
    table = table.astype(dict.fromkeys(["sex", "cp", "fbs", "restecg", "exang"], "Int64"))
    write_csv(table.drop(columns=["row", "target", "slope", "ca", "thal"]), out)


if __name__ == "__main__":
    typer.run(main)
