"""What a site does alone: the comparison with a model of its own, and a recalibrated copy."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from fedward.errors import FedwardError
from fedward.inputs.visits.windows import read_windows
from fedward.reports import own_model
from fedward.samples import Samples
from fedward.study.load import load_study
from fedward.study.mapping import Mapping
from fedward.training.trained import NOT_PRIVATE, Model
from fedward_deploy import api
from fedward_deploy.cli import app
from made_up import TIMED, YES_NO, random_model, registry


def too_high(study):
    """It ranks by age, with risks that are too high and too alike."""
    model = random_model(study, spread=0)
    model.last.head.weight.data[0, 0], model.last.head.bias.data[0] = 0.5, 1
    return model


def test_a_site_learns_whether_the_shared_model_is_better_than_its_own(tmp_path):
    path, data = registry(tmp_path, patients=600)
    study = load_study(path)
    samples = read_windows(study, data, Mapping()).samples
    judged, noise = np.arange(600) % 3 == 0, np.random.default_rng(1).normal(size=600)
    useless, better = (
        own_model.compare(study, samples, logits, judged) for logits in (noise, 4 * samples.label + noise)
    )
    assert useless["ranking"]["difference_interval"][1] < 0 < better["ranking"]["difference_interval"][0]
    assert useless["brier"]["difference_interval"][0] > 0 and (useless["patients"], useless["fitted_on"]) == (200, 600)
    assert useless["ranking"]["shared"] == pytest.approx(roc_auc_score(samples.label[judged], noise[judged]))
    few = samples.take(np.arange(600) < 8)
    assert own_model.compare(study, few, noise[:8], judged[:8]) == {"note": own_model.TOO_FEW_TO_FIT}


def test_a_sites_own_model_never_scores_a_patient_that_it_was_fitted_to():
    study, random = load_study("ms"), np.random.default_rng(0)
    patient = np.arange(60).repeat(5)  # a patient's five windows are alike, and their label follows from nothing
    rows, label = random.normal(size=(60, len(study.inputs()))).astype(np.float32), random.integers(2, size=60)
    samples = Samples(pd.DataFrame({"patient_id": patient}), rows, label[patient], patient[:, None].repeat(2, axis=1))
    assert roc_auc_score(samples.label, own_model.cross_validated(study, samples)) < 0.65


@pytest.mark.parametrize("endpoint", [YES_NO, TIMED])
def test_a_recalibrated_copy_suits_new_patients_of_its_site_and_keeps_their_order(tmp_path, endpoint):
    study, data = registry(tmp_path, endpoint, patients=1500)
    model = too_high(study)
    own = api.recalibrate(model, data)
    fresh = registry(tmp_path, endpoint, patients=800, seed=1)[1]
    found = api.evaluate(own, fresh)["test"]
    for row in found.get("by_horizon", [found]):
        assert row["observed_expected"] == pytest.approx(1, abs=0.15)
        assert row["calibration_slope"] == pytest.approx(1, abs=0.4)
    assert (
        own.privacy["recalibrated"]["observed_expected_interval"][1] < 0.7 < 1.5 < own.privacy["recalibrated"]["slope"]
    )
    before, after = (api.predict(each, fresh).risks["risk"] for each in (model, own))
    assert before.corr(after, "spearman") > 0.9999 and before.mean() > 0.5


def test_a_copy_is_marked_wherever_it_is_shown_and_opens_for_nothing_that_would_send_it(tmp_path):
    study, data = registry(tmp_path, patients=150)
    too_high(study).save(tmp_path / "shared")
    command = list(map(str, ["recalibrate", tmp_path / "shared", "--data", data, "--out", tmp_path / "own"]))
    assert NOT_PRIVATE in CliRunner().invoke(app, command).output
    assert "left as it is" in str(CliRunner().invoke(app, command).exception)
    own = api.load_model(tmp_path / "own")
    assert own.privacy["epsilon"] is None and NOT_PRIVATE in api.predict(own, data).notes
    api.evaluate(own, data, tmp_path / "report")
    page = (tmp_path / "report" / "report.html").read_text()
    assert "is not private" in page and "Inside epsilon" not in page
    with pytest.raises(FedwardError, match="cannot be sent"):
        Model.load(tmp_path / "own")


def test_data_that_cannot_recalibrate_a_model_is_refused(tmp_path):
    study, data = registry(tmp_path)
    model, table = too_high(study), pd.read_csv(data)
    with pytest.raises(FedwardError, match="needs 10 patients with the event"):
        api.recalibrate(model, table[:15], tmp_path / "own")
    with pytest.raises(FedwardError, match="worse than chance"):
        api.recalibrate(model, table.assign(disease=1 - table["disease"]), tmp_path / "own")
    assert not (tmp_path / "own").exists()
