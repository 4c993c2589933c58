"""Exact test AUROC through the real executables, beside pooled logistic regression on the same splits.

    python benchmarks/accuracy.py STUDY --data PATH [--splits 5] [arguments of `fedward simulate`]

Each split is a new simulation, so it has new split keys and new noise. The pooled model has every record and true
labels in one place, and no privacy.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold

from fedward.inputs.modalities import read_labels, read_modality
from fedward.prediction import places, with_evidence
from fedward.privacy.split import in_test, positions
from fedward.study.mapping import Mapping
from fedward.training.evidence import decode, encode
from fedward.training.fusion import EVIDENCE, evidence
from fedward.training.trained import Model
from fedward_client.sources import SiteData
from fedward_client.storage.folder import SiteFolder


def pooled(x, y, patient, test):
    """The penalty is chosen by cross-validation on the training patients."""
    folds = list(GroupKFold(5).split(x[~test], groups=patient[~test]))
    model = LogisticRegressionCV(
        Cs=7, cv=folds, scoring="neg_log_loss", l1_ratios=[0], max_iter=2000, use_legacy_attributes=False
    )
    return roc_auc_score(y[test], model.fit(x[~test], y[~test]).decision_function(x[test]))


def last_and_mean(dense):
    """Of windows or signals, whose last column marks what is real."""
    values, real = dense[..., :-1], dense[..., -1:]
    return np.hstack([values[:, -1], values.sum(1) / np.maximum(real.sum(1), 1)])


def horizontal(model, sites):
    parts = []
    for site in sites:
        samples = SiteData(site, site.approval(model.study.name)).windows(model.study)
        test = in_test(samples, model.study.split, bytes.fromhex(site.identity.split_key))
        parts.append((last_and_mean(samples.inputs()), samples.label, samples.keys["patient_id"].to_numpy(), test))
    return {"pooled, no privacy": pooled(*map(np.concatenate, zip(*parts, strict=True)))}


def vertical(model, sites, summary, data, scratch):
    study = model.study
    (label_site,) = (site for site in sites if "labels" in site.approval(study.name).holds)
    wanted = read_labels(study, data, Mapping()).frame
    test = positions(bytes.fromhex(label_site.identity.split_key), wanted["patient_id"]) < study.split.test

    def features(folder, name, rows):
        return read_modality(study, name, folder, Mapping()).samples(rows, model.assets, scratch / "cache")[0]

    columns, clean = [], np.zeros((len(wanted), len(study.modalities), EVIDENCE))
    for index, name in enumerate(study.modalities):
        samples = features(data, name, wanted)
        rows = samples.rows
        if rows.ndim == 3:
            mean = last_and_mean(rows)[:, rows.shape[2] - 1 :]
            rows = np.hstack(
                [mean, last_and_mean(np.abs(rows - np.pad(mean, [(0, 0), (0, 1)])[:, None]) * rows[..., -1:])]
            )
        columns.append(np.zeros((len(wanted), rows.shape[1])))
        columns[-1][places(samples.keys, wanted)] = rows
        clean[places(samples.keys, wanted), index] = evidence(model.blocks[name], samples)
    known = clean[..., 0].any(axis=1)
    arrays = np.hstack(columns), wanted["label"].to_numpy(), wanted["patient_id"].to_numpy(), test
    found = {"pooled, no privacy": pooled(*(array[known] for array in arrays))}
    coarse = decode(encode(clean.reshape(-1, EVIDENCE))).reshape(clean.shape)
    exact, sent = (with_evidence(wanted[test], rows[test], {}).samples for rows in (clean, coarse))
    found["AUROC lost to 8-bit evidence"] = np.subtract(
        *(roc_auc_score(part.label, model.last.logits(part)) for part in (exact, sent))
    )
    for view in summary["views"]:
        if not view["corrupted"] and (view["averaged"] or len(view["kept"]) == 1):
            found["plain average" if view["averaged"] else f"{view['kept'][0]} alone"] = view["auroc"]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--splits", type=int, default=5)
    options, passed_on = parser.parse_known_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for split in range(options.splits):
            out = Path(scratch, str(split))
            arguments = ["simulate", options.study, "--data", options.data, "--out", out, "--seed", str(split)]
            subprocess.run(
                [sys.executable, "-m", "fedward_deploy", *arguments, *passed_on], check=True, stdout=subprocess.DEVNULL
            )
            model, summary = Model.load(out / "model"), json.loads((out / "summary.json").read_text())
            sites = [SiteFolder(path) for path in (out / "sites").iterdir()]
            test = summary["test"]  # the model beside it is scored on all sites' test patients together
            row = {"fedward": test.get("pooled_auroc", test["auroc"]), "within sites": test["auroc"]}
            row["calibration error"] = test["ece"]
            if model.study.kind == "horizontal":
                rows.append(row | horizontal(model, sites))
            else:
                rows.append(row | vertical(model, sites, summary, options.data, Path(scratch)))
            print(f"split {split}: {rows[-1]['fedward']:.3f}", file=sys.stderr)
    print(pd.DataFrame(rows).agg(["mean", "std", "min", "max"]).T.round(4).to_string())


if __name__ == "__main__":
    main()
