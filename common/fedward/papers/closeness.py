"""How alike synthetic and real windows are. It reads raw data, so it stays at the site."""

from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import NearestNeighbors

_FOLDS = 5
_MOST = 2000


def closeness(real: np.ndarray, synthetic: np.ndarray) -> dict[str, Any]:
    """Both are [windows, ...], on the model's scale. Give real windows in order of patient and time.

    A patient's windows overlap, so folds are runs of neighbouring windows: a shuffle would let the classifier
    recognise the patients that it has seen. An AUROC near 0.5 means that it cannot tell the two kinds apart.
    `covered` counts the real windows that are the nearest to some synthetic one.
    """
    found: dict[str, Any] = {"real": len(real), "synthetic": len(synthetic)}
    if min(len(real), len(synthetic)) < _FOLDS:
        return found | {"note": f"it takes {_FOLDS} windows of each kind"}
    if real.shape[1:] != synthetic.shape[1:]:
        raise ValueError(f"Real windows have the shape {real.shape[1:]}, and synthetic ones {synthetic.shape[1:]}.")
    real, synthetic = (np.asarray(part, float).reshape(len(part), -1) for part in (real, synthetic))
    if not np.isfinite(synthetic).all():
        return found | {"note": "some synthetic windows are not finite"}
    nearest = NearestNeighbors().fit(real)
    real, synthetic = (part[:: -(-len(part) // _MOST)] for part in (real, synthetic))
    to_real, neighbour = nearest.kneighbors(synthetic, 1)
    found["covered"] = len(np.unique(neighbour))
    distances = {"synthetic_to_real": to_real[:, 0], "real_to_real": nearest.kneighbors(real, 2)[0][:, 1]}
    for name, distance in distances.items():
        found[name] = dict(zip(("least", "low", "median"), np.quantile(distance, [0, 0.05, 0.5]).tolist(), strict=True))
    forest = RandomForestClassifier(30, max_depth=8, random_state=0)
    kind = np.repeat([0, 1], [len(real), len(synthetic)])
    folds = cross_val_score(forest, np.vstack([real, synthetic]), kind, cv=StratifiedKFold(_FOLDS), scoring="roc_auc")
    return found | {"classifier_auroc": float(folds.mean())}
