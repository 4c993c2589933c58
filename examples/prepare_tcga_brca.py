"""Turn FLamby's breast cancer table (TCGA; Liu et al., Cell 2018; Ogier du Terrail et al., 2022) into one for
tcga_brca.yaml, with each patient's region and side of FLamby's split."""

from pathlib import Path

import pandas as pd
import typer

from fedward.data.table import write_csv

# FLamby gives each level a column. A patient with none of them has a level that it left out.
CATEGORIES = {
    "stage": "ajcc_pathologic_stage_Stage ",
    "tumour": "ajcc_pathologic_t_",
    "nodes": "ajcc_pathologic_n_",
    "edition": "ajcc_staging_system_edition_",
    "race": "race_",
    "ethnicity": "ethnicity_",
    "morphology": "morphology_",
    "treated": "treatment_or_therapy_",
}
COLUMNS = {
    "pid": "patient_id",
    "age_at_index": "age",
    "ajcc_pathologic_m_MX": "metastasis_not_assessed",
    "prior_malignancy_yes": "prior_malignancy",
    "T": "days",
    "E": "died",
}


def main(source: Path, out: Path) -> None:
    given = pd.read_csv(source / "brca.csv").merge(pd.read_csv(source / "train_test_split.csv"), on="pid")
    table = given[list(COLUMNS)].rename(columns=COLUMNS).astype({"days": int, "died": int})
    for name, prefix in CATEGORIES.items():
        levels = given.filter(regex=f"^{prefix}")
        levels.columns = levels.columns.str.removeprefix(prefix)
        table[name] = pd.from_dummies(levels, default_category="other")
    write_csv(table.assign(region=given["fold2"].str[-1], split=given["fold"]), out)


if __name__ == "__main__":
    typer.run(main)
