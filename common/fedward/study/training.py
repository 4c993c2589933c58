"""How one block of a study is trained."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from fedward.study.settings import Settings

# Past this many times the default clip, few gradients are clipped, and the default learning rate falls no further.
_WIDEST_CLIP = 6
_ADAM_RATE = 0.01


class Adversarial(Settings):
    steps: int = Field(0, ge=0, le=100)
    radius: float = Field(0.1, gt=0)
    step_size: float = Field(0.01, gt=0)
    weight: float = Field(0.3, ge=0, le=1)


class Training(Settings):
    rounds: int = Field(20, ge=1)
    max_rounds: int = Field(100, ge=1, le=10_000)
    local_steps: int = Field(1, ge=1, le=10_000)
    sample_rate: float = Field(1.0, ge=0.001, le=1)
    # Whole passes over the site's samples in shuffled batches, in place of `local_steps` and `sample_rate`.
    local_epochs: int | None = Field(None, ge=1, le=1000)
    batch_size: int = Field(16, ge=2)
    clip: float | None = Field(0.5, gt=0)
    # Whether the clip widens, and the learning rate falls alike, as far as the noised sizes allow. A prior about the
    # starting weights then keeps a run with little noise from overfitting. A study of features that states neither the
    # clip nor the rate has this by default.
    adaptive_clip: bool = False
    clip_per: Literal["patient", "sample"] = "patient"
    optimiser: Literal["sgd", "adam", "adamw"] = "sgd"
    learning_rate: float = Field(3.0, gt=0)
    schedule: Literal["constant", "cosine"] = "constant"
    weight_decay: float = Field(0, ge=0, le=1)
    # FedProx: how hard each local step is pulled back to the round's weights.
    proximal_mu: float = Field(0, ge=0)
    # How sites' updates combine: a mean weighted by inverse variance or by size, or their plain sum.
    aggregation: Literal["precision", "size", "sum"] = "precision"
    momentum: float = Field(0.65, ge=0, lt=1)
    # The model is the mean of the checkpoints of this last part of the rounds.
    averaging: float = Field(0.2, ge=0, le=1)
    # The most that noise may move each weight over the run, as a standard deviation. Steps are shortened to fit.
    tolerated_noise: float | None = Field(0.1, gt=0)
    loss: Literal["cross_entropy", "focal"] = "cross_entropy"
    focal_alpha: float = Field(0.25, gt=0, lt=1)
    focal_gamma: float = Field(2.0, ge=0)
    pgd: Adversarial = Adversarial()

    @model_validator(mode="after")
    def _rounds_within_maximum(self) -> Self:
        if self.rounds > self.max_rounds:
            raise ValueError(f"rounds ({self.rounds}) is above max_rounds ({self.max_rounds})")
        return self

    @model_validator(mode="after")
    def _default_rate_fits_the_other_settings(self) -> Self:
        """With no rate given, a round goes about as far as under the defaults."""
        if "learning_rate" not in self.model_fields_set:
            wider = min((self.clip or math.inf) / type(self).model_fields["clip"].default, _WIDEST_CLIP)
            rate = self.learning_rate / wider / (self.local_epochs or self.local_steps)
            rate /= max(1, 2 * rate * (self.proximal_mu + self.weight_decay))
            vars(self)["learning_rate"] = rate if self.optimiser == "sgd" else _ADAM_RATE
        return self

    @model_validator(mode="after")
    def _steps_do_not_overshoot(self) -> Self:
        if self.optimiser == "sgd" and self.learning_rate * (self.proximal_mu + self.weight_decay) > 1:
            raise ValueError("learning_rate times (proximal_mu + weight_decay) must be at most 1")
        return self
