"""A finished model, and the folder that holds everything that prediction needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import nn

from fedward.data.table import write_csv
from fedward.errors import FedwardError
from fedward.files import check_assets, dump_record, link_or_copy, read_record, write_atomic
from fedward.study.load import parse_study
from fedward.study.schema import Study
from fedward.training import equation
from fedward.training.block import Block
from fedward.training.build import build
from fedward.training.hazard import Hazard

NOT_A_DEVICE = "Research software, not a medical device."
NOT_CALIBRATED = "This model is not calibrated: it can rank patients, but its risks may be far too high or too low."
NOT_PRIVATE = "This copy was recalibrated on one site's patients, and is not private. Keep it where the data is."
# The key of `Model.privacy` that marks such a copy, and says what it was fitted to.
RECALIBRATED = "recalibrated"


class BaseRate(NamedTuple):
    """A model's mean risk among the study's patients, and its 95% interval."""

    rate: float
    low: float
    high: float


@dataclass(frozen=True)
class Model:
    """A sample's risk, by the last horizon if any, is the sigmoid of its last block's logit plus `intercept`."""

    study: Study
    blocks: dict[str, Block]
    intercept: float
    run: str
    privacy: dict[str, Any]
    assets: Path
    asset_digests: dict[str, str]
    # Whether its fusion learnt from evidence on the public scale. If not, `predict` gives it exact evidence.
    coarse_evidence: bool = True
    # Each is None where it is not known, as for a model of an earlier release.
    base_rate: BaseRate | None = None
    calibrated: bool | None = None
    # Of the hazard, for time to event.
    baseline: tuple[float, ...] = ()
    # The models that its training started from, the earliest first.
    lineage: tuple[dict[str, Any], ...] = ()

    @classmethod
    def of_run(
        cls,
        study: Study,
        blocks: dict[str, Block],
        intercept: float,
        run: str,
        summary: dict[str, Any],
        assets: Path,
        asset_digests: dict[str, str],
        baseline: Sequence[float] = (),
    ) -> Self:
        """The model that a run's summary describes. The server and every site make the same one."""
        study = study.with_threshold(summary.get("threshold"))
        calibration = _calibration(summary | {"baseline": Hazard(study, baseline).baseline.tolist()})
        return cls(study, blocks, intercept, run, summary["privacy"], assets, asset_digests, **calibration)

    @property
    def hazard(self) -> Hazard:
        return Hazard(self.study, self.baseline)

    @property
    def last(self) -> Block:
        return list(self.blocks.values())[-1]

    @property
    def threshold(self) -> float:
        """A risk of this or more is flagged."""
        return self.study.flag_from()

    @property
    def stays_local(self) -> bool:
        return RECALIBRATED in self.privacy

    def coefficients(self) -> pd.DataFrame | None:
        """The equation of a linear model, in the units of a site's table."""
        return equation.coefficients(self.study, self.last, self.intercept + self.hazard.offsets())

    def save(self, folder: Path) -> None:
        if (coefficients := self.coefficients()) is not None:
            write_csv(coefficients, folder / equation.FILE)
        for name in self.asset_digests:
            link_or_copy(self.assets / name, folder / "assets" / name)
        tensors = {name: tensor.cpu().clone() for name, tensor in self._tensors().items()}
        write_atomic(folder / "weights.safetensors", save(tensors))
        fields = {
            "run": self.run,
            "intended_use": f"{self.study.intended_use} {NOT_A_DEVICE}",
            "label_rule": self.study.label_rule(),
            "intercept": self.intercept,
            "baseline": self.baseline,
            "threshold": self.threshold,
            "calibrated": self.calibrated,
            "base_rate": self.base_rate and self.base_rate._asdict(),
            "privacy": self.privacy,
            "lineage": self.lineage,
            "assets": self.asset_digests,
            "coarse_evidence": self.coarse_evidence,
            "study": self.study.model_dump(mode="json"),
        }
        write_atomic(folder / "model.json", dump_record("model", fields))

    @classmethod
    def load(cls, folder: Path, *, to_use_here: bool = False) -> Self:
        """A recalibrated copy opens only for a caller that will send it nowhere."""
        if not (folder / "model.json").exists() and (folder / "model").is_dir():
            folder = folder / "model"
        if not (path := folder / "model.json").exists():
            raise FedwardError(f"{folder} is not a model folder: it has no model.json.")
        fields = read_record("model", path)
        try:
            study = parse_study(fields["study"], path)
            blocks = {name: build(study, name) for name in study.blocks()}
            parts = fields["intercept"], fields["run"], fields["privacy"], folder / "assets", fields["assets"]
            model = cls(study, blocks, *parts, fields["coarse_evidence"], **_calibration(fields))
            stored = load((folder / "weights.safetensors").read_bytes())
            for name, tensor in model._tensors().items():
                tensor.copy_(stored[name].view(tensor.shape))
        except (KeyError, TypeError, RuntimeError, SafetensorError):
            raise FedwardError(f"{folder} is damaged: its weights do not match its model.json.") from None
        if model.stays_local and not to_use_here:
            raise FedwardError(f"{folder} cannot be sent to other sites. {NOT_PRIVATE} Give the model it came from.")
        check_assets(model.assets, model.asset_digests)
        return model

    def _tensors(self) -> dict[str, nn.Parameter]:
        return {f"{name}/{key}": p for name, block in self.blocks.items() for key, p in block.named_parameters()}


def _calibration(fields: dict[str, Any]) -> dict[str, Any]:
    """From summary.json or model.json, which hold it alike."""
    stored = fields.get("base_rate")
    return {
        "base_rate": BaseRate(**stored) if stored else None,
        "calibrated": fields.get("calibrated"),
        "baseline": tuple(fields.get("baseline", ())),
        "lineage": tuple(fields.get("lineage", ())),
    }
