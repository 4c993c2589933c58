"""SMOTETomek on a site's training features: interpolate the rarer class, then drop pairs on the border."""

from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.metrics import pairwise_distances_argmin

from fedward.errors import Refusal
from fedward.privacy.noise import secure_generator
from fedward.samples import Samples

_NEIGHBOURS = 5


def require() -> None:
    try:
        import imblearn  # noqa: F401
    except ImportError:
        raise Refusal(
            "augmentation.method: smotetomek needs imbalanced-learn at this site: pip install 'fedward[research]'"
        ) from None


def resampled(samples: Samples) -> Samples:
    """A synthetic sample has the follow-up of the nearest real one of its class.

    With fewer than two samples of a class there is nothing to interpolate, and they stay as they are.
    """
    require()
    from imblearn.combine import SMOTETomek
    from imblearn.over_sampling import SMOTE

    rarer = np.flatnonzero(samples.label == np.bincount(samples.label, minlength=2).argmin())
    if len(rarer) < 2:
        return samples
    smote = SMOTE(k_neighbors=min(_NEIGHBOURS, len(rarer) - 1), random_state=int(secure_generator().integers(2**32)))
    sampler, real = SMOTETomek(smote=smote), samples.rows.reshape(len(samples), -1)
    rows, _ = sampler.fit_resample(real, samples.label)
    kept = sampler.tomek_.sample_indices_  # places among the real samples, and after them the new ones
    new = pd.DataFrame({"patient_id": [f"\0synthetic-{place}" for place in kept[kept >= len(samples)]]}, dtype="str")
    keys = pd.concat([samples.keys.iloc[kept[kept < len(samples)]], new], ignore_index=True)
    like = np.where(kept < len(samples), kept, rarer[pairwise_distances_argmin(rows, real[rarer])])
    return replace(samples.take(like), keys=keys, rows=rows.reshape(-1, *samples.rows.shape[1:]).astype(np.float32))
