"""The report's figures, where each may appear, and how a browser shows them."""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from scipy.stats import binomtest
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression

from fedward.inputs.visits.windows import read_windows
from fedward.papers.closeness import closeness
from fedward.privacy.split import in_test
from fedward.reports import bootstrap, convergence, local, metrics, plots
from fedward.reports.metrics import Scores
from fedward.reports.report import by_site, page_of, write_report
from fedward.reports.tables import tables_of
from fedward.study.mapping import Mapping
from fedward.training.build import build
from fedward.training.trained import Model
from fedward_deploy import api
from harness import Network, summary
from made_up import TIMED, registry

PRIVATE = {"subgroups", "densities", "loss", "confidence", "samples_per_patient", "by_site", "closeness", "flow"}
PRIVATE |= {"own_model"}
HOSTILE = "<script>alert(1)</script>$x^$"
CHROMIUM = shutil.which("chromium")


def cohort(patients, each, seed=0, alike=1.5):
    """Scores and patients. With `alike`, a patient's samples share much of their score and their outcome."""
    random, patient = np.random.default_rng(seed), np.repeat(np.arange(patients), each)
    score = random.normal(-1.4, 1, patients)[patient] + random.normal(0, 0.3, len(patient))
    label = random.random(len(patient)) < expit(score + alike * random.normal(size=patients)[patient])
    return Scores(label.astype(int), score, np.ones(len(patient))), patient


def trained(network):
    folder = network.train()
    return network, folder, [site.results(network.study.name, folder.name) for site in network.sites.values()]


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    overrides = [f"title={HOSTILE}", "training.pgd.steps=0"]
    return trained(Network.ms(tmp_path_factory.mktemp("exact"), patients=300, overrides=overrides, allow_exact=True))


@pytest.fixture(scope="module")
def vertical(tmp_path_factory):
    return trained(Network.tables(tmp_path_factory.mktemp("vertical")))


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    root = tmp_path_factory.mktemp("timed")
    return trained(Network(root, *registry(root, TIMED, 900), sites=2, allow_exact=True))


def words(folder):
    """The text of a folder's report."""
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", (folder / "report.html").read_text())).split())


def own(folder):
    return json.loads((folder / "site.json").read_text())


@pytest.mark.parametrize("digits", [0, 1, 9])
def test_metrics_and_curves_agree_with_scikit_learn_with_ties_and_counts(digits):
    (label, score, _), _ = cohort(200, 2)
    score, count = score.round(digits), np.random.default_rng(0).integers(1, 4, len(label))
    found = metrics.measure(Scores(label, score, count), 0.2) | metrics.curves(Scores(label, score, count))
    tenths = metrics.calibration(Scores(label, score, count), 1)
    label, risk = label.repeat(count), expit(score).repeat(count)
    flag = risk >= 0.2
    observed, predicted = calibration_curve(label, risk + 1e-12, n_bins=10)
    sizes = np.unique((risk * 10).astype(int), return_counts=True)[1]
    expected = {
        "auroc": reference.roc_auc_score(label, risk),
        "auprc": reference.average_precision_score(label, risk),
        "sensitivity": reference.recall_score(label, flag),
        "specificity": reference.recall_score(label, flag, pos_label=0),
        "precision": reference.precision_score(label, flag),
        "npv": reference.precision_score(label, flag, pos_label=0),
        "accuracy": reference.accuracy_score(label, flag),
        "balanced_accuracy": reference.balanced_accuracy_score(label, flag),
        "f1": reference.f1_score(label, flag),
        "mcc": reference.matthews_corrcoef(label, flag),
        "brier": reference.brier_score_loss(label, risk),
        "sensitivity_at_90": np.interp(0.1 + 1e-12, *reference.roc_curve(label, risk)[:2]),
        "event_rate": label.mean(),
        "mean_risk": risk.mean(),
        "observed_expected": label.mean() / risk.mean(),
        "calibration_slope": LogisticRegression(C=np.inf, tol=1e-10).fit(logit(risk)[:, None], label).coef_[0, 0],
        "ece": np.average(abs(observed - predicted), weights=sizes),
    }
    assert {name: found[name] for name in metrics.NAMES} == pytest.approx(expected, abs=1e-5)
    tn, fp, fn, tp = reference.confusion_matrix(label, flag).ravel()
    assert found["confusion"] == {"tp": tp, "fp": fp, "fn": fn, "tn": tn}
    groups = np.split(label[risk.argsort()], np.cumsum(tenths["count"], dtype=int)[:-1])
    assert tenths["observed"] == pytest.approx([group.mean() for group in groups], abs=1e-4)
    ends = [binomtest(group.sum(), len(group)).proportion_ci(method="wilson") for group in groups]
    np.testing.assert_allclose(np.transpose([tenths["low"], tenths["high"]]), ends, atol=1e-4)
    assert digits < 9 or tenths["count"] == pytest.approx([len(label) / 10] * 10, abs=3)
    assert reference.auc(*found["roc"].values()) == pytest.approx(expected["auroc"], abs=2e-3)
    points = set(zip(*(part.round(4) for part in reference.precision_recall_curve(label, risk)[1::-1]), strict=True))
    assert set(zip(*found["precision_recall"].values(), strict=True)) <= points
    assert found["decision"]["net_benefit"][19] == pytest.approx((tp - fp / 4) / len(label), abs=1e-4)


def test_a_metric_that_is_not_defined_is_none():
    scores, _ = cohort(50, 1)
    nobody = metrics.measure(scores, 0.9999)
    assert (nobody["precision"], nobody["mcc"], nobody["sensitivity"]) == (None, None, 0)
    assert metrics.measure(scores._replace(label=0 * scores.label), 0.2)["auroc"] is None


def test_intervals_resample_patients_and_the_pooled_ones_come_close():
    scores, patient = cohort(300, 8)
    random, drawn = np.random.default_rng(1), []
    for _ in range(400):
        rows = np.arange(len(patient)).reshape(300, 8)[random.integers(300, size=300)].ravel()
        drawn.append(reference.roc_auc_score(scores.label[rows], scores.logit[rows]))
    expected = np.quantile(drawn, [0.025, 0.975])
    found = bootstrap.intervals(scores, patient, 0.2)
    assert found["auroc_interval"] == pytest.approx(expected, abs=0.01)
    assert np.ptp(bootstrap.intervals(scores, np.arange(len(patient)), 0.2)["auroc_interval"]) < 0.75 * np.ptp(expected)

    sites = [patient // 100 == site for site in range(3)]
    parts = [(Scores(*(values[site] for values in scores)), patient[site] % 100) for site in sites]
    total = sum(bootstrap.band_replicates(*part, 0.2, seed) for seed, part in enumerate(parts))
    pooled = bootstrap.pooled_intervals(scores, total, 0.2, 0.2)
    assert pooled.keys() == {f"{name}_interval" for name in metrics.NAMES}
    for name, interval in pooled.items():
        assert np.ptp(interval) == pytest.approx(np.ptp(found[name]), rel=0.3), name


def test_replicates_show_only_risk_bands_and_at_a_small_site_not_which_samples_share_a_patient():
    scores, patient = cohort(40, 3)
    middles = logit(0.2) + np.array([-2, -0.3, 0.3, 2])[np.searchsorted([-0.75, 0, 0.75], scores.logit - logit(0.2))]
    sent = bootstrap.band_replicates(scores, patient, 0.2, 7)
    np.testing.assert_array_equal(sent, bootstrap.band_replicates(scores._replace(logit=middles), patient, 0.2, 7))
    few, others = patient % 9, patient // 14
    np.testing.assert_array_equal(*(bootstrap.band_replicates(scores, each, 0.2, 7) for each in (few, others)))
    assert bootstrap.intervals(scores, few, 0.2) == {}


def test_what_may_not_leave_a_site_is_only_in_its_own_report_which_names_no_patient(exact):
    network, folder, sites = exact
    pooled, ids = summary(folder), pd.read_csv(network.root / "visits.csv")["patient_id"].unique()
    assert not PRIVATE & pooled.keys()
    assert all(f"{name}_interval" in pooled["test"] for name in ("auroc", "sensitivity", "brier"))
    assert sum(own(site)["cohort"]["test"]["samples"] for site in sites) == pooled["cohort"]["test"]["samples"]
    for site in sites:
        assert summary(site) == pooled
        text = re.sub(r'src="[^"]*"', "", (site / "report.html").read_text()) + (site / "site.json").read_text()
        assert "Keep it where the data is" in text
        assert not [id_ for id_ in ids if id_ in text]
    assert not list(network.root.glob("site-*/work/**/*.samples"))


def test_without_consent_the_coordinators_report_is_all_inside_epsilon(vertical):
    _, folder, sites = vertical
    assert not (PRIVATE | {"cohort", "views"}) & summary(folder).keys()
    assert list(summary(folder)["convergence"]) == ["left", "right", "fusion"]
    assert (folder / "report.html").read_text().count(">Outside epsilon</span>") == 1  # the key to the marks
    assert [list(own(site)["encoders"]) for site in sites] == [["left"], ["left"], ["right"]]
    assert ["views" in own(site) for site in sites] == [False, False, True]


def test_the_label_site_ranks_each_sites_evidence_on_the_test_patients_that_it_holds(vertical):
    sites = vertical[2]
    rows, views = {row["site"]: row for row in by_site(sites)}, own(sites[2])["views"]
    assert rows.keys() == {"site-01: left", "site-02: left", "site-03: right", "site-03"}
    assert rows["site-01: left"]["samples"] == own(sites[0])["encoders"]["left"]["test_samples"]
    (right,) = (view for view in views if view["kept"] == ["right"])
    assert [rows[name]["auroc"] for name in ("site-03", "site-03: right")] == pytest.approx(
        [views[0]["auroc"], right["auroc"]]
    )


def test_a_sites_subgroups_and_rank_are_those_of_its_own_test_patients(exact):
    network, folder, sites = exact
    model, aurocs = Model.load(folder), {}
    for name, site in network.sites.items():
        samples = read_windows(network.study, *network.shards[name]).samples
        test = samples.take(in_test(samples, network.study.split, bytes.fromhex(site.identity.split_key)))
        if metrics.enough(
            np.bincount(test.label, minlength=2), metrics.patients_by_outcome(test.label, test.patients())
        ):
            aurocs[name] = reference.roc_auc_score(test.label, model.last.logits(test))
    ranked = [row for row in by_site(sites) if row["rank"]]
    assert {row["site"]: row["auroc"] for row in ranked} == pytest.approx(aurocs)
    assert [row["auroc"] for row in ranked] == pytest.approx(sorted(aurocs.values(), reverse=True))

    visits = pd.read_csv(path := network.root / "visits.csv")
    samples = read_windows(network.study, path, Mapping()).samples
    rows = samples.keys.assign(label=samples.label, logit=model.last.logits(samples)).merge(visits)
    groups = {(row["by"], row["group"]): row for row in api.evaluate(model, path)["subgroups"]}
    chosen = {("sex", "M"): rows["sex"] == "M", ("edss", "above 3"): rows["edss"] > 3}
    chosen["windows a patient", "2 to 3"] = rows.groupby("patient_id")["label"].transform("size").between(2, 3)
    for key, part in ((key, rows[mask]) for key, mask in chosen.items()):
        assert (groups[key]["samples"], groups[key]["patients"]) == (len(part), part["patient_id"].nunique())
        assert groups[key]["auroc"] == pytest.approx(reference.roc_auc_score(part["label"], part["logit"]))


def test_pooled_results_by_horizon_and_subgroup_are_those_of_the_sites_test_patients(timed):
    _, folder, sites = timed
    pooled, owns = summary(folder), [own(site) for site in sites]
    sizes = [each["cohort"]["test"]["samples"] for each in owns]
    for place, row in enumerate(pooled["test"]["by_horizon"]):
        at_sites = pd.DataFrame([each["test"]["by_horizon"][place] for each in owns])
        for key in ("event_rate", "mean_risk"):
            assert row[key] == pytest.approx(
                np.average(at_sites[key].fillna(0), weights=sizes - at_sites["left_out"]), abs=2e-3
            )
    assert pooled["test"]["c_index"] == pytest.approx(owns[np.argmax(sizes)]["test"]["c_index"], abs=0.1)
    assert [row["group"] for row in pooled["subgroups"]] == ["F", "M", "unknown"]
    for place, row in enumerate(pooled["subgroups"]):
        assert row["patients"] == sum(each["subgroups"][place]["patients"] for each in owns)
    assert sum(row["patients"] for row in pooled["subgroups"]) == sum(sizes)
    assert all("Is it better than my own?" in words(site) for site in sites)


def test_the_report_leads_with_what_default_sites_get_and_each_table_is_a_csv(timed, exact):
    _, folder, sites = timed
    text, test = words(folder), summary(folder)["test"]
    assert text.index("What sites on their default policy get") < text.index("Exact results, which every")
    assert "Methods, to paste" in text and "log(marker + 0.5)" in text
    for each in (folder, sites[0], exact[1], exact[2][0]):
        assert (each / "report.html").read_text().count("<table") == len(list(each.glob("report-tables/*.csv"))) > 3
    table = pd.read_csv(folder / "report-tables/exact-performance.csv", index_col="Measure")
    assert table.loc["C-index within sites"].tolist() == pytest.approx([test["c_index"], *test["c_index_interval"]])
    assert (sites[0] / "report-tables").stat().st_mode & 0o077 == 0


def hidden(test, random):
    """With about half of its figures hidden by the noise."""
    gone = [key for key in test if f"{key}_interval" in test and random.random() < 0.5]
    kept = {key: value for key, value in test.items() if key.removesuffix("_interval") not in gone}
    parts = {key: [hidden(row, random) for row in test[key]] for key in ("by_horizon", "subgroups") if key in test}
    return kept | parts | dict.fromkeys(gone)


@pytest.mark.parametrize("seed", range(12))
def test_whatever_the_noise_hides_the_page_is_whole_and_no_estimate_lacks_its_interval(timed, exact, seed, monkeypatch):
    monkeypatch.setattr(plots, "plot", lambda *_, **__: "")
    network, folder, _ = (timed, exact)[seed % 2]
    found = {key: value for key, value in summary(folder).items() if key not in ("cohort", "subgroups")}
    found["test"] = hidden(found.pop("noised_test"), np.random.default_rng(seed))
    found["too_small"] = {"words": "It is too small.", "would_help": ["More patients"]}
    page = page_of(network.study, found)
    assert "It is too small." in page and not re.search(r"\b(None|nan|not defined)\b|: \.\s", page)
    if (table := tables_of(page).get("private-performance")) is not None:
        assert table["Estimate"].notna().equals(table["Estimate low"].notna())


def test_a_site_with_no_test_patients_says_that_the_comparison_flatters_the_shared_model(timed, tmp_path):
    network, folder, _ = timed
    samples = read_windows(network.study, *network.shards["site-01"]).samples
    held = {"predictor": replace(samples, keys=samples.keys.assign(test=False))}
    local.write_site_report(tmp_path, Model.load(folder), "north", held, summary(folder))
    assert "no patient was held out for the test" in words(tmp_path) and "which flatters it" in words(tmp_path)


def test_a_report_that_fails_does_not_keep_a_sites_patient_files(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "describe", lambda *_: 1 / 0)
    network, _, sites = trained(Network.ms(tmp_path, sites=2, overrides=["model.deep_weight=0"]))
    assert all((site / "model" / "model.json").exists() and not (site / "report.html").exists() for site in sites)
    assert not list(network.root.glob("site-*/work/**/*.samples"))


def test_convergence_is_the_distance_from_the_final_logits(exact):
    study = exact[0].study.model_copy(update={"model": exact[0].study.model.model_copy(update={"deep_weight": 0})})
    arrays = {}
    for share in (0, 0.75, 1):
        arrays["predictor"] = np.full(build(study, "predictor").size(), share, np.float32)
        convergence.record(arrays, study, "predictor", build(study, "predictor"))
    assert convergence.distances(arrays, study) == {"predictor": [1, 0.25, 0]}


def test_closeness_tells_copies_lookalikes_and_strangers_apart(exact, tmp_path):
    real, alike = np.random.default_rng(0).normal(size=(2, 150, 3, 2))
    copies, fresh, shifted = (closeness(real, other) for other in (real[:50], alike, alike + 3))
    assert copies["synthetic_to_real"]["median"] < 1e-6 < copies["real_to_real"]["least"]
    assert fresh["synthetic_to_real"]["median"] == pytest.approx(fresh["real_to_real"]["median"], rel=0.15)
    assert abs(fresh["classifier_auroc"] - 0.5) < 0.12
    assert shifted["classifier_auroc"] > 0.99
    assert (copies["covered"], closeness(real, real[0] + alike / 100)["covered"]) == (50, 1)
    assert "note" in closeness(real, alike[:2])
    local.write_site_report(tmp_path, Model.load(exact[1]), "north", {}, summary(exact[1]), closeness=fresh)
    assert f"real ones with AUROC {fresh['classifier_auroc']:.3f}" in (tmp_path / "report.html").read_text()


def test_a_sites_page_gives_its_ledger_and_at_the_label_site_its_match_rates(vertical, tmp_path):
    _, folder, sites = vertical
    ledger = {"dataset": "eyes", "run": 5.0, "spent": 7.25, "cap": None}
    matches = [
        {"site": "site-01", "modality": "left", "patients": 120, "assigned": 240, "usable": 60},
        {"site": "site-02", "modality": "left", "patients": 0, "assigned": 0, "usable": 0},
    ]
    pages = []
    for given in (matches, None):
        local.write_site_report(
            tmp_path, Model.load(folder), "north", {}, summary(folder), ledger=ledger, matches=given
        )
        pages.append(words(tmp_path))
        assert own(tmp_path)["ledger"] == ledger
    assert "site-01 left 120 240 60 25%" in pages[0] and "Match rate" not in pages[1]
    assert "This run, in this site's ledger 5.00 All runs on the data set eyes 7.25 Its cap unbounded" in pages[0]
    assert ["is the randomised labels" in page for page in pages] == [True, False]
    assert "is charged at each" not in words(sites[2])


# Runs outside the reports, whose own policy forbids scripts, and looks into a frame of each.
_INSPECT = """<body><script>
onload = () => document.body.textContent = JSON.stringify([...document.querySelectorAll("iframe")].map(frame => {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  return {
    text: page.body.innerText, active: all("script, link, iframe, [src]:not([src^='data:'])").length,
    images: all("img").map(image => image.naturalWidth), unmarked: all("figure:not(:has(.scope))").length,
    overflow: page.documentElement.scrollWidth - frame.clientWidth,
  };
}))</script>"""


@pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")
def test_a_browser_draws_every_kind_of_report_offline_and_users_text_stays_text(exact, vertical, timed, tmp_path):
    network, folder, sites = exact
    rows = [row | {"site": HOSTILE} for row in by_site(sites)]
    write_report(tmp_path / "named", network.study, summary(folder) | {"site_names": [HOSTILE], "by_site": rows})
    api.evaluate(Model.load(folder), network.root / "visits.csv", tmp_path / "external")
    folders = [tmp_path / "named", tmp_path / "external", sites[0], vertical[1], vertical[2][0], vertical[2][2]]
    folders += [timed[1], timed[2][0]]
    frames = "".join(f'<iframe width="400" src="{(each / "report.html").as_uri()}"></iframe>' for each in folders)
    (tmp_path / "frames.html").write_text(_INSPECT + frames)
    options = "--headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking --dump-dom"
    command = [CHROMIUM, *options.split(), "--allow-file-access-from-files", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "frames.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    pages = json.loads(unescape(re.search(r"<body>(.*)</body>", shown, re.DOTALL)[1]))
    assert len(pages) == len(folders)
    for page in pages:
        assert (page["active"], page["unmarked"]) == (0, 0)
        assert page["overflow"] <= 0
        assert page["images"] and all(page["images"])
        assert not re.search(r"\b(None|nan|not defined)\b", page["text"])
    assert f"3 sites: {HOSTILE}." in pages[0]["text"]
    assert pages[0]["text"].count(HOSTILE) == 3 + len(rows)
    assert f"AUROC {summary(folder)['test']['auroc']:.3f} (" in pages[0]["text"]
    assert "Left out: the patient's first visit" in pages[1]["text"]
