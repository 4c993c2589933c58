"""The settings from which a plan can build bounded releases. Any other key or value makes a study unbounded."""

from collections.abc import Callable, Iterator
from typing import Any

from fedward.study.schema import Study

# Any value of these keys, and of all keys below them, is private. What reads inputs and labels reads one patient.
_ANY_VALUE = """
    name title intended_use kind seed event_rate recalibrate sites clinic_model subgroups ratios
    window columns time_axis index_visits features endpoint include modalities sample_key
    privacy.epsilon privacy.delta privacy.unit privacy.noise privacy.sites_per_patient privacy.samples_per_patient
    privacy.size_share privacy.calibration_share privacy.sigma privacy.site_samples
    privacy.describe_epsilon expected_patients split.test split.validation split.test_sites
    federation.quorum federation.deadline federation.patience federation.participation federation.topology
    labels.rule labels.epsilon labels.samples_per_patient
    alignment.max_patients alignment.max_samples alignment.min_shared alignment.match_on
    training.rounds training.max_rounds training.local_steps training.sample_rate training.batch_size
    training.optimiser training.learning_rate training.schedule training.weight_decay training.proximal_mu
    training.aggregation training.momentum training.averaging training.tolerated_noise training.loss
    training.focal_alpha training.focal_gamma training.adaptive_clip
    training.pgd.steps training.pgd.radius training.pgd.step_size training.pgd.weight
    model.width model.heads model.layers model.feed_forward model.stride model.dropout model.streams model.join
    model.linear_path model.memory_path model.deep_weight model.stream_pace model.deep_patients
    fusion.heads fusion.temperature fusion.drop_rate fusion.corrupt_rate fusion.share fusion.modality_gain
    fusion.kl_weight fusion.sparsity_weight fusion.feature_width fusion.fused_width fusion.hidden_width
    fusion.dropout fusion.hidden_l2
    augmentation.minority_ratio augmentation.tau augmentation.epochs augmentation.critic_steps
    augmentation.gradient_penalty augmentation.learning_rate augmentation.batch_size
"""
_PRIVATE: dict[str, Callable[[Any], bool]] = dict.fromkeys(_ANY_VALUE.split(), lambda _: True) | {
    "training.clip": lambda value: value is not None,
    "training.clip_per": lambda value: value == "patient",
    "training.local_epochs": lambda value: value is None,
    "privacy.noise_on": lambda value: value == "step",
    "split.by": lambda value: value in ("patient", "time", "site"),
    "augmentation.method": lambda value: value == "none",
    "threshold": lambda value: value == "event_rate" or isinstance(value, float),
    "standardise": lambda value: value == "study",
    "deal_by": lambda value: value == "patient",
    "fusion.mode": lambda value: value == "late",
    "fusion.batch_norm": lambda value: value is False,
}


def non_private_settings(study: Study) -> dict[str, Any]:
    """Each by its dotted key. The fusion's training has the keys of the other blocks'."""
    return dict(_walk("", study.model_dump(mode="json")))


def _walk(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if private := _PRIVATE.get(key.replace("fusion.training.", "training.")):
        if not private(value):
            yield key, value
    elif isinstance(value, dict) and value:
        for name, part in value.items():
            yield from _walk(f"{key}.{name}".lstrip("."), part)
    else:
        yield key, value
