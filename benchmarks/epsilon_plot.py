"""Draw AUROC against epsilon from the results of examples/experiments/epsilon-ms.yaml.

python benchmarks/epsilon_plot.py runs/epsilon-ms auroc-by-epsilon.svg
"""

import sys
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from fedward.reports.page import COLOURS

CURVES = {"local": "fedward, each site adds its full noise", "shared": "fedward, shared noise"}


def main(folder, target):
    runs = pd.read_csv(Path(folder, "runs.csv")).pivot(index="seed", columns="arm", values="auroc")
    pooled, alone = (runs.filter(regex=f"^{kind}").mean() for kind in ("pooled", "one site"))
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for (arm, label), colour in zip(CURVES.items(), COLOURS, strict=False):
        own = runs.filter(regex=f"^{arm} ").rename(columns=lambda name: float(name.split()[-1])).sort_index(axis=1)
        error = own.sub(runs[pooled.idxmax()], axis=0).sem()
        axes.errorbar(own.columns, own.mean(), error, marker="o", capsize=3, color=colour, label=label)
    axes.axhline(pooled.max(), color=COLOURS[2], linestyle="--", label=f"{pooled.idxmax()}, no privacy")
    axes.axhline(alone.max(), color=COLOURS[3], linestyle="-.", label="the best site alone, no privacy")
    axes.axhline(alone.mean(), color=COLOURS[4], linestyle=":", label="the average site alone, no privacy")
    axes.set(
        xscale="log", xlabel="Epsilon per patient", ylabel="Test AUROC", title="Synthetic MS: 517 patients, 10 sites"
    )
    axes.set_xticks(own.columns, [f"{epsilon:g}" for epsilon in own.columns])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fedward"}):
        figure.savefig(target, metadata={"Date": None} if target.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
