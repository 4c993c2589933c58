"""The settings under which no epsilon bounds what a run reveals about a patient. The plan reads this list alone."""

from fedward.study.schema import HorizontalStudy, Study, VerticalStudy


def breaches(study: Study) -> list[str]:
    """Each as the setting, and why it breaks the promise."""
    blocks = study.blocks().values()
    fusion = study.fusion if isinstance(study, VerticalStudy) else None
    found = {
        "clip: null. Nothing bounds one patient's gradient, so no amount of noise hides it.": (
            any(training.clip is None for training in blocks)
        ),
        "clip_per: sample. A patient with many samples moves the model many times the bound.": (
            any(training.clip_per == "sample" for training in blocks)
        ),
        "local_epochs. The number of steps follows the site's true size, and batches are not Poisson samples.": (
            any(training.local_epochs for training in blocks)
        ),
        "privacy.noise_on: update. The local steps have no noise, so one patient steers all of them.": (
            study.privacy.noise_on == "update"
        ),
        f"augmentation.method: {study.augmentation.method}. One raw record shapes many synthetic ones.": (
            study.augmentation.method != "none"
        ),
        "threshold: youden. The threshold comes from exact validation scores.": study.threshold == "youden",
        "standardise: site. One patient shifts the inputs of all others at the site.": (
            isinstance(study, HorizontalStudy) and study.standardise == "site"
        ),
        "deal_by: window. One patient is at many sites, and each of them charges that patient anew.": (
            isinstance(study, HorizontalStudy) and study.deal_by == "window"
        ),
        "fusion.mode: joint. The label site gets full embeddings every round, so it can rebuild the inputs.": (
            fusion and fusion.mode == "joint"
        ),
        "fusion.batch_norm. Batch statistics mix patients, and travel in the model.": fusion and fusion.batch_norm,
    }
    return [reason for reason, applies in found.items() if applies]
