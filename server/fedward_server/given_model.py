"""A model folder that a command names: to validate, or to start training from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedward.enrolment.charter import Charter
from fedward.errors import FedwardError
from fedward.files import file_digest
from fedward.study.inputs import input_differences, outcome_differences, scaling_differences
from fedward.study.schema import PREDICTOR, HorizontalStudy, Study
from fedward.training.build import build
from fedward.training.deep_path import as_trained
from fedward.training.start import linear_start
from fedward.training.trained import Model
from fedward_server.checkpoint import Checkpoint


class GivenModel:
    def __init__(self, folder: Path) -> None:
        self.model = Model.load(folder)
        self.folder = folder if (folder / "model.json").exists() else folder / "model"
        self.digest = "-".join(file_digest(self.folder / name)[:16] for name in ("model.json", "weights.safetensors"))
        self.linear_only = not (isinstance(study := self.model.study, HorizontalStudy) and study.model.deep_weight)

    def is_of(self, run: Checkpoint) -> bool:
        """Whether it is that run's model, unchanged."""
        if run.id != self.model.run or self.model.privacy != run.summary.get("privacy"):
            return False
        return all(np.allclose(run.arrays[name], block.weights()) for name, block in self.model.blocks.items())

    def check_for_validation(self, study: Study) -> None:
        trained = self.model.study
        self._refuse("be validated in", study, input_differences(study, trained) + outcome_differences(study, trained))

    def start_for(self, study: Study) -> dict[str, np.ndarray]:
        """Its weights by block, for training under `study`. Its outcome may be another."""
        trained, blocks = self.model.study, self.model.blocks
        own = as_trained(study, linear_only=self.linear_only)
        self._refuse("start", study, input_differences(study, trained))
        if (
            isinstance(own, HorizontalStudy)
            and isinstance(trained, HorizontalStudy)
            and own.features
            and not own.model.deep_weight
            and self.linear_only
        ):
            self._refuse("start", study, scaling_differences(study, trained, rescaled=True))
            return {PREDICTOR: linear_start(own, trained, blocks[PREDICTOR])}
        self._refuse("start", study, scaling_differences(study, trained) + _network_differences(own, trained))
        if any(build(own, name).size() != block.size() for name, block in blocks.items()):
            self._refuse("start", study, ["its network has another shape"])
        return {name: block.weights() for name, block in blocks.items()}

    def to_validate(self, state: Checkpoint, charter: Charter) -> None:
        model = self.model
        self.check_for_validation(charter.study)
        self._check_assets(charter)
        state.arrays |= {name: block.weights() for name, block in model.blocks.items()}
        state.linear_only, state.intercept = False, model.intercept
        state.arrays[f"{charter.last_block}/baseline"] = np.array(model.baseline, float)
        privacy = {key: model.privacy.get("with_start", model.privacy).get(key) for key in ("epsilon", "delta")}
        state.model = {"study": model.study.model_dump(mode="json"), "privacy": privacy, "calibrated": model.calibrated}
        state.model |= {"name": model.study.name, "run": model.run, "digest": self.digest}

    def to_start_from(self, state: Checkpoint, charter: Charter) -> None:
        state.arrays, state.linear_only = self.start_for(charter.study), self.linear_only
        self._check_assets(charter)

    def as_import(self, state: Checkpoint, study: Study) -> None:
        """Its patients are not known here, so its epsilon is stated beside the run's, and not as part of it."""
        privacy = self.model.privacy
        whole = privacy.get("with_start", privacy)
        cost, sites = whole.get("epsilon"), study.privacy.sites_per_patient
        if sites > privacy.get("sites_per_patient", 1):
            cost = whole.get("epsilon_by_sites", {}).get(str(sites))
        state.imported = {"epsilon": cost, "delta": whole.get("delta", 0.0), "noise": privacy.get("noise", "local")}
        state.lineage = [*self.model.lineage, ancestor(self.model.run, self.model.study.name, privacy, self.digest)]

    def _check_assets(self, charter: Charter) -> None:
        other = [name for name, digest in charter.assets.items() if self.model.asset_digests.get(name) != digest]
        self._refuse("be used in", charter.study, [f"the public file {name} is not the model's" for name in other])

    def _refuse(self, verb: str, study: Study, differences: Sequence[str]) -> None:
        if differences:
            raise FedwardError("\n  - ".join([f"The model in {self.folder} cannot {verb} {study.name}:", *differences]))


def ancestor(run: str, study: str, privacy: dict[str, Any], digest: str | None = None) -> dict[str, Any]:
    """An entry of a model's lineage. A model from outside the server's folder has the digests of its two files."""
    return {"run": run, "study": study, "epsilon": privacy.get("epsilon"), "digest": digest}


def _network_differences(study: Study, trained: Study) -> list[str]:
    def settings(of: Study) -> dict[str, Any]:
        if isinstance(of, HorizontalStudy) and of.modalities:
            return {"modalities": list(of.modalities)}
        if isinstance(of, HorizontalStudy):
            own = of.model.model_dump(exclude={"dropout", "stream_pace", "deep_patients"})
            return {"window": of.window} | {f"model.{key}": value for key, value in own.items()}
        return {"modalities": list(of.modalities), "fusion.heads": of.fusion.heads}

    mine, its = settings(study), settings(trained)
    return [f"{key} is {its[key]} in the model, and {mine[key]} in the study" for key in mine if mine[key] != its[key]]
