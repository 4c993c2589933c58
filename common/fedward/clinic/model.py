"""The clinic's model as the label site holds it, and how it does on that site's test patients."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit

from fedward.clinic.fusion import ClinicFusion, as_published, has_own, own_only
from fedward.clinic.threshold import Target
from fedward.reports import figures, metrics, own_model
from fedward.reports.tested import Tested
from fedward.samples import Samples
from fedward.study.schema import FUSION, VerticalStudy
from fedward.training.trained import BaseRate, Model

Figures = dict[str, Any]

# What the report shows, for the site to choose from.
_CHOICES = [Target(metric=metric, value=value) for metric in Target.METRICS for value in (0.8, 0.9, 0.95)]


class ClinicModel:
    """`evidence` has the fusion's rows of the label site's samples. Their keys say which are for the `test`.

    Without a `target`, the threshold is the number that the study gives, or else it follows from the default one.
    """

    def __init__(self, published: Model, evidence: Samples, target: Target | None = None) -> None:
        assert isinstance(published.study, VerticalStudy)
        self.published, self.study, test = published, published.study, evidence.keys["test"].to_numpy(bool)
        self.training, self.test = evidence.take(~test), evidence.take(test)
        self.fusion = ClinicFusion(self.study, self.training)
        self.target = target or (Target() if self.study.threshold == "event_rate" else None)
        found = self._threshold(self.target) if self.target else None
        self.threshold, why = found or self.study.flag_from(), "as the study says"
        if found:
            why = f"for {self.target} on this site's training patients"
        elif self.target:
            why += f": this site's training patients have too few outcomes to find {self.target}"
        self.flags = f"A risk of {self.threshold:.3g} or more is flagged, {why}."

    def as_model(self) -> Model:
        """For scoring the fusion's rows. It is never saved."""
        risks = expit(self.fusion.logits(self.training))
        rate = float(risks.mean()) if len(risks) else self.study.event_rate
        ends = metrics.wilson(np.array(rate), np.array(max(self.training.keys["patient_id"].nunique(), 1)))
        return replace(
            self.published,
            study=self.study.model_copy(update={"threshold": self.threshold}),
            blocks={FUSION: self.fusion},
            intercept=0.0,
            baseline=tuple(self.fusion.baseline),
            base_rate=BaseRate(rate, *ends.tolist()),
            calibrated=True,
        )

    def figures(self) -> Figures:
        """For the label site's own report. Under censoring, all but the C-index are for the last horizon."""
        test, logits = self.test, self.fusion.logits(self.test)
        published = self.published.last.logits(as_published(test)) + self.published.intercept
        attention = self.fusion.weights_by_modality(test.rows).sum(axis=0) / max(len(test), 1)
        found = {
            "metric": "C-index" if self.study.horizons else "AUROC",
            "flags": self.flags,
            "threshold": self.threshold,
            "keeps_alone": self.fusion.keeps_alone,
            "training": self._tested(self.training, self.fusion.logits(self.training)).counted(),
            "attention": dict(zip(self.study.modalities, attention.tolist(), strict=True)),
            "test": self._measured(test, logits),
            "published": self._beside(test, logits, published),
            "choices": [
                {"target": str(target), "threshold": threshold} | self._at(threshold)
                for target in _CHOICES
                if (threshold := self._threshold(target))
            ],
        }
        if self.fusion.alone:
            own = own_only(test)
            found["alone"] = self._beside(own, logits[has_own(test.rows)], self.fusion.alone.logits(own.rows))
        return found

    def in_words(self) -> list[str]:
        """What a reader of a screening's flags must know."""
        lines = [f"These are the risks of the clinic's model. {self.flags}"]
        if not (found := self._at(self.threshold)):
            return [*lines, "There were too few test patients to check that."]
        each = [
            f"{name} was {figures.figure(found[name], 2)}"
            + (f" (95% interval {figures.interval(ends, 2)})" if (ends := found.get(f"{name}_interval")) else "")
            for name in Target.METRICS
        ]
        return [*lines, f"On its test patients, {' and '.join(each)}."]

    def _threshold(self, target: Target) -> float | None:
        label, logits, weight = self._tested(self.training, self.fusion.logits(self.training)).scores
        return target.threshold(expit(logits), label, weight)

    def _at(self, threshold: float) -> Figures:
        tested = self._tested(self.test, self.fusion.logits(self.test))
        found = tested.figures(threshold, self.study.event_rate, few=True)
        return {key: value for key, value in found.items() if key.removesuffix("_interval") in Target.METRICS}

    def _tested(self, samples: Samples, logits: np.ndarray) -> Tested:
        return Tested.of(samples, logits, max(self.study.horizons, default=None), self.study.event_rate)

    def _measured(self, samples: Samples, logits: np.ndarray) -> Figures:
        tested = self._tested(samples, logits)
        return tested.counted() | tested.figures(self.threshold, self.study.event_rate)

    def _beside(self, samples: Samples, logits: np.ndarray, other: np.ndarray) -> Figures:
        """The AUROC or C-index of the `clinic`'s model and of an `other`, their `difference`, and the other's error."""
        measured = self._measured(samples, other)
        found = {key: value for key, value in measured.items() if key.startswith(("samples", "brier"))}
        if measured["auroc"] is None:
            return found
        return found | (own_model.ranking(samples, {"clinic": logits, "other": other}) or {})
