"""The groups of settings that only a vertical study has, beside its modalities."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedward.study.settings import Name, Settings
from fedward.study.training import Training


class Role(Settings):
    """What one site holds. A role with no name goes to the next site that is enrolled."""

    name: Name | None = None
    holds: tuple[Name, ...] = Field(min_length=1)


class Labels(Settings):
    """How a site without labels gets its training labels."""

    rule: str = "The label is the one in labels.csv."
    epsilon: float | None = Field(2.0, gt=0, le=20)
    # How many of a patient's samples share that epsilon. The rest do not train the encoders there.
    samples_per_patient: int = Field(1, ge=1)


class Alignment(Settings):
    max_patients: int = Field(10_000, ge=1, le=200_000)
    max_samples: int = Field(10_000, ge=1, le=400_000)
    min_shared: int = Field(10, ge=1)
    # For sites that share no id: match keys, each a list of columns, in the order in which they are tried.
    match_on: tuple[Annotated[tuple[Name, ...], Field(min_length=1)], ...] = Field((), max_length=16)

    def columns(self) -> list[str]:
        """Those of the match keys, beside the id."""
        return [*dict.fromkeys(column for key in self.match_on for column in key if column != "patient_id")]

    def points(self) -> int:
        """The length of a site's blinded list."""
        return self.max_patients * max(len(self.match_on), 1)


class EncoderTraining(Training):
    """For features with an L2 norm of about 1, and labels that are partly flipped.

    The learning rate is what convergence takes without noise. Under noise, `tolerated_noise` sets the step.
    """

    rounds: int = Field(60, ge=1)
    clip: float | None = Field(0.25, gt=0)
    learning_rate: float = Field(32.0, gt=0)
    momentum: float = Field(0.8, ge=0, lt=1)
    averaging: float = Field(0.1, ge=0, le=1)
    tolerated_noise: float | None = Field(0.8, gt=0)


class FusionTraining(EncoderTraining):
    """A narrower clip cuts confident mistakes short, and risks get too confident. A wider one slows the gates."""

    rounds: int = Field(10, ge=1)
    clip: float | None = Field(1.5, gt=0)
    learning_rate: float = Field(0.5, gt=0)
    momentum: float = Field(0.5, ge=0, lt=1)
    averaging: float = Field(0.25, ge=0, le=1)
    tolerated_noise: float | None = Field(0.15, gt=0)


class Fusion(Settings):
    heads: int = Field(4, ge=1, le=16)
    temperature: float = Field(0.5, gt=0)
    drop_rate: float = Field(0.1, ge=0, lt=1)
    corrupt_rate: float = Field(0.15, ge=0, lt=1)
    # Its part of the training budget. The encoders share the rest equally.
    share: float = Field(0.1, gt=0, lt=1)
    # How far training can move one modality's factor from the others'. None is the number of modalities.
    modality_gain: float | None = Field(None, ge=0, le=64)
    training: FusionTraining = FusionTraining()
    # The weights in the loss of the divergence between fused and single logits, and of the gates' size.
    kl_weight: float = Field(0, ge=0)
    sparsity_weight: float = Field(0, ge=0)
    # `joint` fuses every round, on the encoders' embeddings. The keys below are for it alone.
    mode: Literal["late", "joint"] = "late"
    # Of an embedding. A signal's is half as wide.
    feature_width: int = Field(128, ge=2, le=1024)
    fused_width: int = Field(256, ge=1, le=4096)
    hidden_width: int = Field(64, ge=1, le=4096)
    dropout: float = Field(0.3, ge=0, lt=1)
    hidden_l2: float = Field(1e-4, ge=0)
    batch_norm: bool = False

    @model_validator(mode="after")
    def _joint_network_fits(self) -> Self:
        if self.mode == "joint" and self.fused_width % self.heads:
            raise ValueError("fused_width must be a multiple of heads")
        if self.batch_norm and (self.mode != "joint" or self.training.clip is not None):
            raise ValueError("batch_norm mixes patients' gradients: it needs mode: joint and training.clip: null")
        return self
