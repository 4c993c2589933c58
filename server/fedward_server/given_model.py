"""A model folder that a command names: to validate, or to start training from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedward.enrolment.charter import Charter
from fedward.errors import FedwardError
from fedward.files import file_digest
from fedward.study.inputs import input_differences, outcome_differences, scaling_differences
from fedward.study.schema import HorizontalStudy, Study
from fedward.training.build import build
from fedward.training.deep_path import as_trained
from fedward.training.trained import Model
from fedward_server.checkpoint import Checkpoint


class GivenModel:
    def __init__(self, folder: Path) -> None:
        self.folder = (
            folder / "model" if not (folder / "model.json").exists() and (folder / "model").is_dir() else folder
        )
        self.model = Model.load(folder)
        self.digest = "-".join(file_digest(self.folder / name)[:16] for name in ("model.json", "weights.safetensors"))

    def is_of(self, run: Checkpoint) -> bool:
        """Whether it is that run's model, unchanged."""
        same = all(
            np.allclose(run.arrays.get(n, 0), b.weights())
            for n, b in self.model.blocks.items()
            if run.id == self.model.run
        )
        return run.id == self.model.run and same and self.model.privacy == run.summary.get("privacy")

    def check_for_validation(self, study: Study) -> None:
        trained = self.model.study
        self._refuse("be validated in", study, input_differences(study, trained) + outcome_differences(study, trained))

    def check_as_start(self, study: Study) -> bool:
        """Returns whether it is the linear path alone. Its outcome may be another."""
        trained = self.model.study
        self._refuse("start", study, input_differences(study, trained) or scaling_differences(study, trained))
        linear_only = not (isinstance(trained, HorizontalStudy) and trained.model.deep_weight)
        own = as_trained(study, linear_only=linear_only)
        shapes = [
            [(name, p.shape) for name, p in build(s, b).named_parameters()]
            for b in own.blocks()
            for s in (own, trained)
        ]
        if shapes[::2] != shapes[1::2] or not linear_only:
            self._refuse("start", study, _network_differences(own, trained))
        if shapes[::2] != shapes[1::2]:
            self._refuse("start", study, ["its network has another shape"])
        return linear_only

    def to_validate(self, state: Checkpoint, charter: Charter) -> None:
        model = self.model
        self.check_for_validation(charter.study)
        self._put(state, charter)
        state.linear_only, state.intercept = False, model.intercept
        state.arrays[f"{charter.last_block}/baseline"] = np.array(model.baseline, float)
        privacy = {key: model.privacy.get(key) for key in ("epsilon", "delta")}
        state.model = {"study": model.study.model_dump(mode="json"), "privacy": privacy, "calibrated": model.calibrated}
        state.model |= {"name": model.study.name, "run": model.run, "digest": self.digest}

    def to_start_from(self, state: Checkpoint, charter: Charter) -> None:
        """Its patients are not known here, so its epsilon is stated beside the run's, and not as part of it."""
        state.linear_only = self.check_as_start(charter.study)
        self._put(state, charter)
        privacy = self.model.privacy
        whole = privacy.get("with_start", privacy)
        state.imported = {"epsilon": whole.get("epsilon"), "delta": whole.get("delta", 0.0)}
        state.lineage = [*self.model.lineage, ancestor(self.model.run, self.model.study.name, privacy, self.digest)]

    def _put(self, state: Checkpoint, charter: Charter) -> None:
        other = [name for name, digest in charter.assets.items() if self.model.asset_digests.get(name) != digest]
        self._refuse("be used in", charter.study, [f"the public file {name} is not the model's" for name in other])
        state.arrays |= {name: block.weights() for name, block in self.model.blocks.items()}

    def _refuse(self, verb: str, study: Study, differences: Sequence[str]) -> None:
        if differences:
            raise FedwardError("\n  - ".join([f"The model in {self.folder} cannot {verb} {study.name}:", *differences]))


def ancestor(run: str, study: str, privacy: dict[str, Any], digest: str | None = None) -> dict[str, Any]:
    """An entry of a model's lineage. A model from outside the server's folder has the digests of its two files."""
    return {"run": run, "study": study, "epsilon": privacy.get("epsilon"), "digest": digest}


def _network_differences(study: Study, trained: Study) -> list[str]:
    def settings(of: Study) -> dict[str, Any]:
        if isinstance(of, HorizontalStudy):
            own = of.model.model_dump(exclude={"dropout", "stream_pace", "deep_patients"})
            return {"window": of.window} | {f"model.{key}": value for key, value in own.items()}
        return {"fusion.heads": of.fusion.heads}

    mine, its = settings(study), settings(trained)
    return [f"{key} is {its[key]} in the model, and {mine[key]} in the study" for key in mine if mine[key] != its[key]]
