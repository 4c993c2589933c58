"""The study file. Everything that a site needs to work out its own noise is here."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedward.study.cohort import Cohort
from fedward.study.mapping import Text
from fedward.study.modalities import Modalities
from fedward.study.settings import Name, Settings
from fedward.study.training import Training
from fedward.study.vertical import Alignment, EncoderTraining, Fusion, Labels, Role

LABELS = "labels"
FUSION = "fusion"
PREDICTOR = "predictor"
MAX_SITES = 1024


class Privacy(Settings):
    epsilon: float | None = Field(3.0, ge=0.01, le=100)
    # What `describe` costs. Training and `validate` each cost `epsilon`.
    describe_epsilon: float = Field(1.0, ge=0.01, le=100)
    delta: float = Field(1e-5, ge=1e-10, le=1e-3)
    unit: str = Field("patient", max_length=40)
    # `shared` divides the noise that one site would add among the sites, so that only their encrypted sum is private.
    noise: Literal["local", "shared"] = "local"
    # The most sites of a horizontal study that one patient may be at. Epsilon holds for such a patient.
    sites_per_patient: int = Field(1, ge=1, le=16)
    # How many of a patient's samples count in full in calibration and in the noised evaluation.
    samples_per_patient: int = Field(4, ge=1)
    size_share: float = Field(0.02, gt=0, le=0.3)
    calibration_share: float = Field(0.12, gt=0, le=0.3)
    # A fixed noise multiplier for training, in place of the one that `epsilon` gives. The cost is then what it is.
    sigma: float | None = Field(None, ge=0.25, le=1000)
    # `update` noises a site's summed gradient once a round, in place of each step's.
    noise_on: Literal["step", "update"] = "step"
    # A typical site's training samples. Only the nominal figures of a study with `local_epochs` read it.
    site_samples: int | None = Field(None, ge=1)


class Augmentation(Settings):
    """Synthetic training samples, made at each site. The keys after `method` are ProxiWGANP's."""

    method: Literal["none", "proxiwganp", "smotetomek"] = "none"
    minority_ratio: float = Field(0.45, gt=0, le=0.5)
    # A window further than this from its nearest real one is penalised. None leaves a plain WGAN-GP.
    tau: float | None = Field(1.0, ge=0)
    epochs: int = Field(200, ge=1)
    critic_steps: int = Field(5, ge=1)
    gradient_penalty: float = Field(10, ge=0)
    learning_rate: float = Field(2e-4, gt=0)
    batch_size: int = Field(64, ge=1)


class Split(Settings):
    by: Literal["patient", "time", "site"] = "patient"
    # 0 trains on everyone, and tests nobody.
    test: float = Field(0.3, ge=0, lt=1)
    # With `by: site`, every patient of these sites is tested, and every other patient trains.
    test_sites: tuple[Text, ...] = Field((), max_length=MAX_SITES)
    # Kept out of training, for `threshold: youden`.
    validation: float = Field(0, ge=0, lt=1)

    @model_validator(mode="after")
    def _whole_sites_are_held_out(self) -> Self:
        if (self.by == "site") != bool(self.test_sites):
            raise ValueError("`by: site` and test_sites go together")
        if self.test_sites and self.validation:
            raise ValueError("`by: site` has no validation set")
        if len(set(self.test_sites)) < len(self.test_sites):
            raise ValueError("test_sites names a site twice")
        if self.test_sites:
            vars(self)["test"] = 0.0
        return self

    @model_validator(mode="after")
    def _some_is_left(self) -> Self:
        if self.test + self.validation >= 1:
            raise ValueError("test and validation leave nothing to train on")
        return self


class Federation(Settings):
    # The part of a block's sites without which a round waits.
    quorum: float = Field(0.6, gt=0, le=1)
    # Seconds after which a round that has its quorum goes on without the rest.
    deadline: float = Field(600, gt=0)
    # Seconds of silence after which a site counts as lost, and is not waited for.
    patience: float = Field(30, ge=3)
    # The part of a block's sites that is drawn for each round.
    participation: float = Field(1, gt=0, le=1)
    # In a `ring`, the encrypted sum is sealed from site to site. In a `star`, the server adds.
    topology: Literal["star", "ring"] = "star"

    def quorum_of(self, sites: int) -> int:
        return math.ceil(self.quorum * sites - 1e-9)


class Network(Settings):
    width: int = Field(128, ge=4, le=1024)
    heads: int = Field(4, ge=1)
    layers: int = Field(2, ge=1, le=12)
    feed_forward: int = Field(256, ge=1, le=4096)
    stride: int = Field(4, ge=1)
    dropout: float = Field(0.1, ge=0, lt=1)
    streams: Literal["both", "lstm", "transformer"] = "both"
    join: Literal["cross_attention", "concatenation"] = "cross_attention"
    linear_path: bool = True
    # The forward LSTM's state at the index visit goes straight to the output too.
    memory_path: bool = True
    # The factor on the joined streams. 0 takes away the whole deep path, and leaves logistic regression.
    deep_weight: float = Field(0.1, ge=0)
    # The streams' learning-rate multiplier, relative to the output layer. It also scales their `tolerated_noise`.
    stream_pace: float = Field(0.05, gt=0, le=1)
    # A run trains the deep path only if its effective sample size under noise is at least this.
    deep_patients: int = Field(1000, ge=0)

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.width % 2 or self.width % self.heads:
            raise ValueError("width must be even and a multiple of heads")
        if not self.linear_path and not self.deep_weight:
            raise ValueError("with no linear_path, deep_weight must be above 0")
        return self


class _Study(Settings):
    name: Name
    title: str = ""
    intended_use: str = "Research only."
    event_rate: float = Field(gt=0, lt=1)
    # At all sites together. Only the warning that a study is too small reads it.
    expected_patients: int | None = Field(None, ge=1, le=10**9)
    seed: int = Field(0, ge=0, lt=2**32)
    privacy: Privacy = Privacy()
    training: Training = Training()
    split: Split = Split()
    federation: Federation = Federation()
    augmentation: Augmentation = Augmentation()
    # Whether the training residuals correct the intercept and the slope after the last round.
    recalibrate: bool = True
    threshold: Literal["event_rate", "youden"] | Annotated[float, Field(gt=0, lt=1)] = "event_rate"

    @property
    def joint(self) -> bool:
        """Whether a fusion trains in every round, with the encoders."""
        return False

    def flag_from(self) -> float:
        """The risk from which a sample is flagged. A finished model's study holds Youden's threshold as a number."""
        return self.event_rate if isinstance(self.threshold, str) else self.threshold

    def with_threshold(self, found: float | None) -> Self:
        """The study of a finished model. Only `youden` takes a threshold from the run."""
        if self.threshold != "youden" or found is None or not 0 < found < 1:
            return self
        return self.model_copy(update={"threshold": found})

    @model_validator(mode="after")
    def _test_sites_spend_what_the_others_do(self) -> Self:
        if self.split.test_sites and self.privacy.sigma:
            raise ValueError("split.by: site states one epsilon for training and test sites, so it takes no sigma")
        return self

    @model_validator(mode="after")
    def _youden_has_a_validation_set(self) -> Self:
        if self.threshold == "youden" and not self.split.validation:
            raise ValueError("threshold: youden needs split.validation above 0")
        return self


class HorizontalStudy(Cohort, Modalities, _Study):
    """Every site holds whole patients: a table with `features`, or a labels table and `modalities`."""

    kind: Literal["horizontal"] = "horizontal"
    model: Network = Network()
    # `site` replaces the features' public centres and scales with each site's own means and deviations.
    standardise: Literal["study", "site"] = "study"
    # What a simulation partitions among its sites.
    deal_by: Literal["patient", "window"] = "patient"

    def blocks(self) -> dict[str, Training]:
        return {PREDICTOR: self.training}

    def trains_deep_path(self, effective_size: float) -> bool:
        """In a run with this effective sample size: the patients who would give as precise a sum with no noise."""
        model = self.model
        return bool(model.deep_weight) and (effective_size >= model.deep_patients or not model.linear_path)

    def without_deep_path(self) -> Self:
        """The study as a small run trains it. One with no linear path stays as it is."""
        if not self.model.linear_path:
            return self
        return self.model_copy(update={"model": self.model.model_copy(update={"deep_weight": 0.0})})

    @model_validator(mode="before")
    @classmethod
    def _defaults_suit_the_data(cls, given: Any) -> Any:
        """Without visits there is no window and no deep path, and a patient has one sample, or two eyes."""
        if not isinstance(given, dict) or not (given.get("modalities") or given.get("time_axis") == "none"):
            return given
        groups: dict[str, dict[str, Any]] = {
            "model": {"deep_weight": 0},
            "privacy": {"samples_per_patient": 2 if given.get("sample_key") else 1},
        }
        own = {key: group | given.get(key, {}) for key, group in groups.items() if isinstance(given.get(key, {}), dict)}
        return {"time_axis": "none", "window": 1, "index_visits": "all"} | given | own

    @model_validator(mode="after")
    def _clip_adapts_unless_stated(self) -> Self:
        stated = self.training.model_fields_set & {"adaptive_clip", "clip", "learning_rate", "local_epochs"}
        if self.features and not stated and self.training.optimiser == "sgd":
            vars(self)["training"] = self.training.model_copy(update={"adaptive_clip": True})
        return self

    @model_validator(mode="after")
    def _has_features_or_modalities(self) -> Self:
        if bool(self.features) == bool(self.modalities):
            raise ValueError("give features or modalities, and not both. Beside other modalities, a table is one too")
        if not self.modalities:
            if self.sample_key:
                raise ValueError("sample_key is for a study with modalities")
            return self
        if LABELS in self.modalities:
            raise ValueError(f"a modality cannot be named '{LABELS}'")
        for_visits = {
            "time_axis": self.time_axis != "none",
            "columns": self.columns,
            "model.deep_weight": self.model.deep_weight,
            "standardise": self.standardise != "study",
            "deal_by": self.deal_by != "patient",
            "augmentation": self.augmentation.method != "none",
        }
        if stated := [key for key, given in for_visits.items() if given]:
            raise ValueError(f"{stated[0]} is for a study with features, and this one has modalities")
        return self

    @model_validator(mode="after")
    def _shared_noise_has_one_plain_sum(self) -> Self:
        """A share of the noise protects nothing until it is added to the others, so nothing may be done with it."""
        training, federation = self.training, self.federation
        needs = {
            "training.local_steps: 1": training.local_steps == 1,
            "training.local_epochs: null": training.local_epochs is None,
            "training.optimiser: sgd": training.optimiser == "sgd",
            "training.schedule: constant": training.schedule == "constant",
            "training.weight_decay: 0": not training.weight_decay,
            "a number as training.clip": training.clip is not None,
            "training.aggregation: precision or size": training.aggregation != "sum",
            "federation.participation: 1": federation.participation == 1,
            "federation.topology: star": federation.topology == "star",
        }
        if self.privacy.noise == "shared" and (unmet := [need for need, met in needs.items() if not met]):
            raise ValueError(f"privacy.noise: shared needs {' and '.join(unmet)}")
        return self

    @model_validator(mode="after")
    def _augments_windows(self) -> Self:
        if self.augmentation.method == "smotetomek":
            raise ValueError("augmentation.method: smotetomek is for vertical studies")
        if self.time_axis == "none" and self.split.by == "time":
            raise ValueError("split.by: time needs dated visits")
        return self


class ModalityStudy(HorizontalStudy):
    """A horizontal study of modalities, whose features need the encoders' training settings."""

    training: EncoderTraining = EncoderTraining()


class VerticalStudy(Modalities, _Study):
    kind: Literal["vertical"] = "vertical"
    sites: tuple[Role, ...] = Field(min_length=2, max_length=MAX_SITES)
    training: EncoderTraining = EncoderTraining()
    labels: Labels = Labels()
    alignment: Alignment = Alignment()
    fusion: Fusion = Fusion()
    # Whether a run also makes the model that stays at the sites, which screenings then use.
    clinic_model: bool = True

    @property
    def joint(self) -> bool:
        return self.fusion.mode == "joint"

    @property
    def has_clinic_model(self) -> bool:
        return self.clinic_model and not self.joint

    def blocks(self) -> dict[str, Training]:
        return dict.fromkeys(self.modalities, self.training) | {FUSION: self.fusion.training}

    def label_rule(self) -> str:
        return super().label_rule() if self.horizons else self.labels.rule

    @model_validator(mode="after")
    def _roles_cover_the_study(self) -> Self:
        held = [part for role in self.sites for part in role.holds]
        if not self.modalities:
            raise ValueError("modalities: a vertical study needs at least one")
        if reserved := {LABELS, FUSION} & set(self.modalities):
            raise ValueError(f"a modality cannot be named '{reserved.pop()}'")
        if unknown := set(held) - {LABELS, *self.modalities}:
            raise ValueError(f"sites: '{min(unknown)}' is neither '{LABELS}' nor a modality of this study")
        if missing := set(self.modalities) - set(held):
            raise ValueError(f"sites: no site holds '{min(missing)}'")
        if held.count(LABELS) != 1:
            raise ValueError(f"sites: exactly one site must hold '{LABELS}'")
        if self.split.by != "patient":
            raise ValueError("split.by: a vertical study splits by patient")
        if taken := {"date", self.sample_key, *self.endpoint.columns()} & set(self.alignment.columns()):
            raise ValueError(f"alignment.match_on: the column '{taken.pop()}' does not say who a patient is")
        if self.privacy.noise == "shared":
            raise ValueError("privacy.noise: shared is for horizontal studies")
        if self.privacy.sites_per_patient > 1:
            raise ValueError("privacy.sites_per_patient: a vertical study's epsilon holds at any number of its sites")
        if self.split.validation:
            raise ValueError("split.validation: a vertical study has no validation set")
        if self.augmentation.method == "proxiwganp":
            raise ValueError("augmentation.method: proxiwganp is for horizontal studies")
        return self


Study = HorizontalStudy | VerticalStudy
