"""The papers' recipes: what they cost, who refuses them, and that each part does what its equation says."""

import json
import math
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from sklearn.metrics import roc_curve

from fedward import prediction
from fedward.audit.report import audit
from fedward.errors import FedwardError, Refusal
from fedward.inputs.kinds.text import TextBackbone, TextModality
from fedward.inputs.modalities import read_labels
from fedward.inputs.visits.windows import read_windows
from fedward.papers import proxiwganp, smotetomek, youden
from fedward.papers.closeness import closeness
from fedward.papers.nominal import renyi_epsilon
from fedward.papers.step import FUSED, Distillation, local_update
from fedward.privacy.accounting import Mechanism
from fedward.privacy.plan import make_plan
from fedward.privacy.private_settings import non_private_settings
from fedward.privacy.split import in_test, in_validation
from fedward.privacy.statement import as_text, statement
from fedward.privacy.step import clipped_sum
from fedward.samples import Samples
from fedward.study.load import load_study, presets
from fedward.study.mapping import Mapping
from fedward.training.build import build
from fedward.training.objective import Objective
from fedward.training.packing import Padded
from fedward.training.trained import Model
from fedward_client.policy import ledger_run
from fedward_client.sources import DEALT, SiteData
from fedward_client.storage.patient_files import write_frame
from fedward_proto.payloads_pb2 import Reply, Request
from fedward_server.federation import Refused
from fedward_server.tasks import vertical
from harness import SMALL_MS, TABLES, DirectGrid, Network, ms_data, summary, table_data

SMALL_PAPER = [*SMALL_MS, "augmentation.epochs=3", "training.local_epochs=1", "split.validation=0.3"]
NO_NOISE = Mechanism(name="training", patients=(0, 1))


@pytest.fixture(scope="module")
def visits(tmp_path_factory):
    return ms_data(tmp_path_factory.mktemp("visits"), 60)


@pytest.fixture(scope="module")
def windows(visits):
    return read_windows(load_study("ms"), visits, Mapping()).samples.take(np.arange(60))


def requests(grid, task):
    asked = [(site, Request.FromString(sent), Reply.FromString(got)) for site, sent, got in grid.traffic]
    return [entry for entry in asked if entry[1].task == task]


def network_of(study, seed=0):
    model = build(study, "predictor")
    return model.load(model.weights() + np.random.default_rng(seed).normal(0, 0.1, model.size()))


def update(study, samples, mechanism=NO_NOISE, **options):
    return local_update(network_of(study), samples, Objective(study.training, 0.0), mechanism, size=40, **options)


@pytest.mark.parametrize(("sigma", "printed"), [(0.8, 9.1), (1.0, 5.7), (1.5, 2.8), (2.0, 1.8)])
def test_table_9_counts_one_step_a_round(sigma, printed):
    assert renyi_epsilon(sigma, 16 / 223, 100, 1e-5) == pytest.approx(printed, abs=0.06)


def test_the_statement_gives_the_papers_figure_the_real_count_and_no_bound():
    study = load_study("ms-paper")
    found = statement(study, make_plan(study))
    claimed, taken = found["nominal"]
    assert found["epsilon"] is None
    assert (claimed["steps"], taken["steps"]) == (100, 7000)
    assert claimed["epsilon"] == pytest.approx(28, abs=1.5) and taken["epsilon"] == pytest.approx(398, abs=5)
    assert "unbounded" in as_text(found) and "One raw record shapes many" in as_text(found)
    study = load_study("glaucoma-paper")
    found = statement(study, make_plan(study))
    assert found["epsilon"] is None and found["nominal"][0]["epsilon"] == pytest.approx(0.5, abs=0.001)
    assert "rebuild the inputs" in as_text(found)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ms", ["training.clip=null"]),
        ("ms", ["training.clip_per=sample"]),
        ("ms", ["training.local_epochs=1"]),
        ("ms", ["privacy.noise_on=update"]),
        ("ms", ["augmentation.method=proxiwganp"]),
        ("ms", ["threshold=youden", "split.validation=0.1"]),
        ("ms", ["standardise=site"]),
        ("ms", ["deal_by=window"]),
        ("tables", ["augmentation.method=smotetomek"]),
        ("tables", ["fusion.mode=joint"]),
        ("tables", ["fusion.training.clip=null"]),
    ],
)
def test_each_breach_alone_is_refused_by_default_and_charged_as_unbounded(tmp_path, visits, kind, settings):
    study, data = ("ms", visits) if kind == "ms" else table_data(tmp_path, 30)
    network = Network(tmp_path, study, data, sites=2, overrides=settings, cap=math.inf)
    assert len(non_private_settings(network.study)) == 1 and make_plan(network.study).epsilon() == math.inf
    name, site = next(iter(network.sites.items()))
    with pytest.raises(FedwardError, match="policy refuses"):
        network.join(name, dataset="guarded")
    run = ledger_run(site.approval(network.study.name), "a-run", None)
    site.ledger.offer(run)
    site.ledger.release(run.id, run.mechanisms[0].name, "", lambda _: b"")
    assert site.ledger.spent(run.dataset) == math.inf
    site.ledger.set_cap("guarded", 1e9)
    with pytest.raises(Refusal, match="unbounded"):
        site.ledger.offer(replace(run, id="another", dataset="guarded"))


def test_an_unbounded_study_has_no_claim_to_audit():
    study = load_study("ms-paper")
    with pytest.raises(FedwardError, match="no claim to audit"):
        audit(study, make_plan(study), trials=20, confidence=0.9, seed=0)


def test_batch_norm_cannot_be_had_with_a_bound():
    with pytest.raises(FedwardError, match="batch_norm mixes patients"):
        load_study("glaucoma", ["fusion.batch_norm=true"])


def test_a_fixed_sigma_costs_what_the_accountant_says():
    plans = [make_plan(load_study("ms", [f"privacy.sigma={sigma}", "training.sample_rate=1"])) for sigma in (2, 20)]
    assert [plan["training/predictor"].noise for plan in plans] == [2, 20]
    assert math.inf > plans[0].epsilon() > 10 > plans[1].epsilon()
    assert make_plan(load_study("ms-paper", ["privacy.epsilon=null"]))["training/predictor"].noise == 0


@pytest.mark.parametrize("setting", ["streams=lstm", "streams=transformer", "join=concatenation"])
def test_in_an_ablated_network_one_patient_moves_the_sum_by_at_most_the_clip(windows, setting):
    study = load_study("ms", [*SMALL_MS, f"model.{setting}", "model.dropout=0", "model.deep_weight=1"])
    model, objective = network_of(study), Objective(study.training, 0.0)
    whole, less = (clipped_sum(model, s, objective, clip=0.01) for s in (windows, windows.take(windows.patients() > 0)))
    assert not non_private_settings(study) and model.size() != build(load_study("ms", SMALL_MS), "predictor").size()
    assert np.linalg.norm(whole - less) == pytest.approx(0.01, rel=0.01)


def test_fedprox_pulls_the_second_step_back_by_mu_times_the_first(windows):
    base = [*SMALL_MS, "model.dropout=0", "training.learning_rate=0.25"]
    plain, pulled = load_study("ms", base), load_study("ms", [*base, "training.proximal_mu=2"])
    first, two = update(plain, windows), replace(NO_NOISE, steps=2)
    assert update(pulled, windows, two) - update(plain, windows, two) == pytest.approx(-0.25 * 2 * first, abs=1e-6)


def test_unclipped_local_epochs_match_torchs_adamw_under_cosine_annealing(windows):
    settings = ["clip=null", "local_epochs=3", "batch_size=999", "pgd.steps=0", "schedule=cosine", "weight_decay=0.5"]
    study = load_study("ms-paper", [*SMALL_MS, "model.dropout=0", *(f"training.{each}" for each in settings)])
    model = network_of(study).requires_grad_(True).train()
    start, adamw = model.weights, torch.optim.AdamW(model.parameters(), 0.001 / 2, weight_decay=0.5)
    with torch.no_grad():
        before = start()
    for _ in range(3):
        adamw.zero_grad()
        total = Objective(study.training, 0.0).loss(model, torch.tensor(windows.inputs()), torch.tensor(windows.label))
        (total / len(windows)).backward()
        adamw.step()
    expected = model.requires_grad_(False).weights() - before
    assert np.quantile(np.abs(update(study, windows, progress=0.5) - expected), 0.9) < 1e-6 < np.abs(expected).mean()


def test_noise_on_the_update_is_sigma_times_the_learning_rate(windows):
    study = load_study("ms-paper", ["training.clip=null"])
    change = update(study, windows.take(np.zeros(len(windows), bool)), replace(NO_NOISE, noise=9), noise_on="update")
    assert change.std() == pytest.approx(9 * 0.001, rel=0.02)


def test_proxiwganp_fills_the_minority_ratio_and_tau_keeps_it_near_real_windows(windows):
    distance = {}
    for tau in ("1", "null"):
        torch.manual_seed(0)
        fast = ["augmentation.epochs=20", "augmentation.critic_steps=1", "augmentation.learning_rate=0.01"]
        study = load_study("ms-paper", [*SMALL_MS, *fast, f"augmentation.tau={tau}"])
        more = proxiwganp.augmented(windows, study.augmentation, study.model)
        assert 0.45 <= more.label.mean() < 0.47 and np.array_equal(more.inputs()[:60], windows.inputs())
        distance[tau] = closeness(windows.inputs(), more.inputs()[60:])["synthetic_to_real"]["median"]
    assert distance["1"] < distance["null"]


def test_proxiwganp_does_not_collapse_onto_one_real_event():
    rows = np.random.default_rng(0).normal(0, 1.3, (100, 19)).astype(np.float32)
    each = np.arange(100, dtype=np.int32)
    real = Samples(pd.DataFrame({"patient_id": each.astype(str)}), rows, np.int8(each < 16), each[:, None])
    network = ["model.width=32", "model.layers=1", "model.heads=2", "model.feed_forward=32"]
    fast = ["augmentation.epochs=100", "augmentation.critic_steps=2", "augmentation.learning_rate=0.002"]
    study = load_study("ms-paper", [*network, *fast])
    torch.manual_seed(1)
    found = closeness(real.inputs()[:16], proxiwganp.augmented(real, study.augmentation, study.model).inputs()[100:])
    assert found["covered"] >= 3 and found["synthetic_to_real"]["median"] > 2


def test_synthetic_samples_have_a_real_events_follow_up(windows):
    study = load_study("ms-paper", SMALL_PAPER)
    timed = replace(windows, follow_up=np.float32([np.arange(60), windows.label]).T)
    flat = replace(timed, rows=windows.inputs()[:, -1], window=None)
    for more in (proxiwganp.augmented(timed, study.augmentation, study.model), smotetomek.resampled(flat)):
        made = more.keys["patient_id"].str.startswith("\0").to_numpy()
        source = more.follow_up[:, 0].astype(int)
        assert made.any() and windows.label[source[made]].all() and np.array_equal(more.follow_up[:, 1], more.label)
        assert np.array_equal(more.inputs()[~made], (flat if more.window is None else timed).inputs()[source[~made]])


def test_ms_paper_takes_none_of_the_default_presets_method():
    study = load_study("ms-paper")
    plain = [f"features.{name}.{key}" for name in study.features for key in ("expect=null", "window_mean=true")]
    assert np.array_equal(*(build(s, "predictor").weights() for s in (study, load_study("ms-paper", plain))))
    assert (study.window, study.split.by, study.split.validation, study.split.test) == (12, "time", 0.1, 0.2)
    assert study.training.pgd.model_dump() == {"steps": 8, "radius": 0.1, "step_size": 0.01, "weight": 0.3}
    assert (study.training.clip, study.training.learning_rate, study.training.schedule) == (1, 0.001, "constant")
    assert (study.privacy.noise, make_plan(study)["training/predictor"].noise) == ("local", 0.5)


def test_the_gans_losses_and_gradients_equal_those_on_padded_windows(windows, monkeypatch):
    study, rows = load_study("ms-paper", SMALL_MS), torch.arange(5, 45)
    x, y = torch.tensor(windows.inputs()), torch.tensor(windows.label)
    gan = proxiwganp.ProxiWGANP(x, y, study.augmentation, study.model)

    def results():
        torch.manual_seed(0)
        made = gan.generate(rows)
        losses = {gan.critic: gan.critic_loss(rows, made.detach()), gan.generator: gan.generator_loss(rows, made)}
        return [(loss, torch.autograd.grad(loss, list(network.parameters()))) for network, loss in losses.items()]

    assert len(proxiwganp.Layout(gan.real[rows], x.device).shelves.real) < len(rows) / 2
    packed = results()
    padded = lambda real, _: SimpleNamespace(windows=Padded(real), shelves=Padded(real))  # noqa: E731
    monkeypatch.setattr(proxiwganp, "Layout", padded)
    torch.testing.assert_close(packed, results(), atol=1e-4, rtol=1e-4)


def test_a_turn_of_the_gan_reads_nothing_back_from_its_device(windows, monkeypatch):
    """The meta device holds no values, so whatever would wait for a GPU raises on it."""
    study, descents = load_study("ms-paper", [*SMALL_MS, "augmentation.critic_steps=2"]), []
    x, y = torch.tensor(windows.inputs()), torch.tensor(windows.label)
    gan = proxiwganp.ProxiWGANP(x, y, study.augmentation, study.model)
    gan.x, gan.y, gan.critic, gan.generator = (part.to("meta") for part in (gan.x, gan.y, gan.critic, gan.generator))
    monkeypatch.setattr(proxiwganp, "_descend", lambda optimiser, loss: loss.backward() or descents.append(optimiser))
    gan.step([torch.arange(8), torch.arange(8, 12)])
    gan.step([torch.arange(8)])
    assert descents == [gan.for_critic, gan.for_critic, gan.for_generator, gan.for_critic]


def test_the_temporal_split_is_70_10_20_in_order_of_time(visits):
    study = load_study("ms-paper")
    samples = read_windows(study, visits, Mapping()).samples
    part = in_validation(samples, study.split, b"") + 2 * in_test(samples, study.split, b"")
    assert np.bincount(part) / len(part) == pytest.approx([0.7, 0.1, 0.2], abs=0.04)
    assert (np.diff(3 * samples.patients() + part) >= 0).all()


def test_youdens_threshold_agrees_with_scikit_learn():
    random = np.random.default_rng(0)
    label = random.integers(2, size=300).astype(np.int8)
    logits = random.normal(label - 1.0)
    found = youden.threshold(youden.histogram(Samples(pd.DataFrame(), logits, label), logits))
    false_rate, true_rate, cuts = roc_curve(label, 1 / (1 + np.exp(-logits)))
    assert found == pytest.approx(cuts[np.argmax(true_rate - false_rate)], abs=1 / 2048)
    assert youden.threshold(np.zeros(youden.LENGTH)) is None


def test_youdens_histogram_does_not_count_the_censored_as_free_of_the_event():
    follow_up = np.float32([[1, 0]] * 20 + [[5, 1]] * 10 + [[20, 0]] * 10)
    samples = Samples(pd.DataFrame(), np.zeros(40), np.int8(follow_up[:, 1]), follow_up=follow_up)
    assert youden.histogram(samples, np.arange(40) / 10, [10]).reshape(2, -1).sum(axis=1).tolist() == [20, 20]


def test_smotetomek_balances_and_keeps_real_samples_with_their_keys(monkeypatch):
    rows, label = np.random.default_rng(0).normal(size=(60, 3, 2)).astype(np.float32), np.int8(np.arange(60) < 15)
    samples = Samples(pd.DataFrame({"patient_id": list(map(str, range(60))), FUSED: rows[:, 0, 0]}), rows, label)
    found = smotetomek.resampled(samples)
    real = found.keys[FUSED].notna().to_numpy()
    assert found.label.mean() == 0.5 and found.label[~real].all()
    assert np.array_equal(found.keys[FUSED][real], found.rows[real, 0, 0])
    monkeypatch.setitem(sys.modules, "imblearn", None)
    with pytest.raises(Refusal, match=r"fedward\[research\]"):
        smotetomek.resampled(samples)


def test_the_fused_logit_pulls_an_encoder_and_gates_feel_the_sparsity_term():
    study = load_study("glaucoma-paper", ["fusion.hidden_l2=0", "fusion.kl_weight=0", "fusion.sparsity_weight=1"])
    encoder, fusion = build(study, "notes"), build(study, "fusion")
    x = torch.randn(1, 300)

    def loss(**keys):
        sample = Samples(pd.DataFrame({"patient_id": ["a"], **keys}), x.numpy(), np.ones(1, np.int8))
        return Distillation(study.training, 0.0, kl_weight=2).batch(encoder, sample, np.arange(1))[1]()

    extra = loss(fused=3.0) - loss()
    risks = [torch.distributions.Bernoulli(logits=z) for z in (torch.tensor([3.0]), encoder(x))]
    assert extra.item() == pytest.approx(2 * torch.distributions.kl_divergence(*risks).item(), rel=1e-4)
    assert loss(fused=math.nan) == loss()
    evidence = torch.rand(5, 3, 132)
    before = fusion.penalty(evidence, torch.zeros(5), 0.0)
    assert fusion.load(2 * fusion.weights()).penalty(evidence, torch.zeros(5), 0.0) == pytest.approx(2 * before)
    assert (fusion.widths, fusion.hidden.weight.shape) == ([128, 128, 64], (64, 256))


def test_ms_paper_trains_and_its_model_predicts(tmp_path, visits):
    network = Network(tmp_path, "ms-paper", visits, sites=3, overrides=SMALL_PAPER, cap=math.inf, allow_exact=True)
    dealt = [SiteData(s, s.approval("ms-paper")).windows(network.study).keys for s in network.sites.values()]
    dealt = pd.concat(keys[keys[DEALT]].assign(site=number) for number, keys in enumerate(dealt))
    assert len(dealt) == len(read_windows(network.study, visits, Mapping()).samples)
    assert not dealt.duplicated(["patient_id", "visit_date"]).any()
    assert dealt.groupby("patient_id")["site"].nunique().max() > 1

    folder = network.train()
    found, model = summary(folder), Model.load(folder)
    assert found["privacy"]["epsilon"] is None and found["rounds_completed"] == 2
    copy = Model.load(own := network.sites["site-01"].results("ms-paper", found["run"]))
    assert "One raw record shapes many" in (folder / "report.html").read_text()
    assert "Synthetic and real windows" in (own / "report.html").read_text()
    assert found["threshold"] == model.study.flag_from() == copy.study.flag_from() != model.study.event_rate
    inputs = prediction.read_inputs(model, visits, Mapping(), labelled=True)
    samples = inputs.samples
    assert samples.rows[np.setdiff1d(samples.window, [-1]), 0].std() == pytest.approx(1, abs=1e-4)
    risks = prediction.risks(model, samples)
    assert (risks["flag"] == (risks["risk"] >= found["threshold"]))[
        abs(risks["risk"] - found["threshold"]) > 1e-6
    ].all()
    confusion = prediction.evaluate(model, inputs)["test"]["confusion"]
    assert confusion["tp"] + confusion["fp"] == risks["flag"].sum()


def test_glaucoma_papers_recipe_learns_resumes_and_screens_and_the_server_sees_only_sealed_sums(tmp_path):
    path, data = table_data(tmp_path, 150)
    recipe = yaml.safe_load(presets()["glaucoma-paper"].read_text())
    tables = {key: value for key, value in yaml.safe_load(TABLES).items() if key not in recipe or key == "modalities"}
    path.write_text(json.dumps(recipe | tables | {"replace": ["modalities"]}))
    quick = ["training.rounds=2", "fusion.feature_width=8", "alignment={max_patients: 150, max_samples: 300}"]
    quick += [f"{block}.weight_decay=0" for block in ("training", "fusion.training")]
    quick += [f"{block}.learning_rate=0.002" for block in ("training", "fusion.training")]
    network = Network(tmp_path, path, data, overrides=quick, cap=math.inf, allow_exact=True)

    class Interrupts(DirectGrid):
        def answer(self, site, request):
            if Request.FromString(request).task == "fuse" and requests(self, "fused_logits"):
                raise KeyboardInterrupt
            return super().answer(site, request)

    with pytest.raises(KeyboardInterrupt):
        network.train(Interrupts(network))
    coordinator = network.coordinator(grid := DirectGrid(network))
    coordinator.conduct()
    folder = coordinator.folder
    assert summary(folder)["test"]["exact"] and summary(folder)["privacy"]["epsilon"] is None
    assert [len(requests(grid, task)) for task in ("fuse", "fused_logits", "distil")] == [
        1,
        1,
        3,
    ]  # only round 2 is repeated
    assert not any(reply.encrypted.parts for _, _, reply in requests(grid, "train"))
    assert not any(request.sums for _, request, _ in requests(grid, "decrypt"))
    model = Model.load(folder)
    # The test set has about 27 patients, too few for a steady figure.
    everyone = prediction.evaluate(model, prediction.read_inputs(model, data, Mapping(), labelled=True))
    assert everyone["test"]["auroc"] > 0.75
    assert model.last.norm.mean.abs().max() > 0.05
    risks = prediction.risks(model, prediction.read_inputs(model, data, Mapping(), labelled=False).samples)
    assert (risks["attention_left"] + risks["attention_right"]).to_numpy() == pytest.approx(1, abs=1e-4)

    state, clinic = coordinator.state, network.sites["site-03"]
    queued = read_labels(network.study, data, Mapping(), labelled=False).frame
    write_frame(clinic.queue(network.study.name), queued)
    vertical.screen(coordinator.federation, state.sites, state.members, "a-screening", None)
    screened = pd.read_csv(clinic.results(network.study.name, state.id) / "screenings" / "a-screening.csv")
    assert screened["risk"].to_numpy() == pytest.approx(risks["risk"].to_numpy(), abs=1e-4)


def test_a_ring_that_breaks_starts_again_and_gives_the_stars_sum(tmp_path, visits):
    class Breaks(DirectGrid):
        def answer(self, site, request):
            if site == "site-03" and Request.FromString(request).task in ("train", "ring")[self.ring :]:
                return self.down.add(site)
            return super().answer(site, request)

    exact = [*SMALL_MS, "privacy.epsilon=null", "training.sample_rate=1", "model.dropout=0", "split.test=0.000001"]
    weights = []
    for topology in ("star", "ring"):
        overrides = [*exact, f"federation.topology={topology}"]
        network = Network(tmp_path / topology, "ms", visits, sites=3, overrides=overrides, cap=math.inf)
        grid = Breaks(network)
        grid.ring = topology == "ring"
        weights.append(Model.load(network.train(grid)).last.weights())
    assert [site for site, *_ in requests(grid, "ring")][:3] == ["site-02", "site-02", "site-01"]
    assert weights[0] == pytest.approx(weights[1], abs=1e-5)


def test_a_site_that_will_not_pass_the_ring_on_stops_a_run_without_quorum(tmp_path, visits):
    class Refuses(DirectGrid):
        def answer(self, site, request):
            refuses = Request.FromString(request).task == "ring"
            return Reply(refusal="No.").SerializeToString() if refuses else super().answer(site, request)

    network = Network(tmp_path, "ms", visits, sites=2, overrides=[*SMALL_MS, "federation.topology=ring"])
    with pytest.raises(Refused, match="ring"):
        network.train(Refuses(network))


def test_participation_fedprox_and_the_ring_keep_the_default_promise(tmp_path, visits):
    settings = ["federation={participation: 0.5, topology: ring}", "training.proximal_mu=0.1", "training.local_steps=2"]
    network = Network(tmp_path, "ms", visits, sites=4, overrides=[*SMALL_MS, *settings, "training.optimiser=adamw"])
    found = summary(network.train(grid := DirectGrid(network)))
    assert [request.round for _, request, _ in requests(grid, "train")] == [1, 1, 2, 2]
    assert 2.9 < found["privacy"]["epsilon"] <= 3


def test_the_two_lambdas_keep_the_default_vertical_promise():
    study = load_study("glaucoma", ["fusion.kl_weight=5", "fusion.sparsity_weight=5"])
    model, rows = build(study, "fusion"), np.random.default_rng(0).random((1, 3, 4), np.float32)
    patient = Samples(pd.DataFrame({"patient_id": ["a"]}), rows, np.ones(1, np.int8))
    model.load(np.ones(model.size()))
    total = clipped_sum(model, patient, Objective(study.fusion.training, 0.0), clip=0.1)
    assert make_plan(study).epsilon() <= 0.5 and np.linalg.norm(total) == pytest.approx(0.1, rel=0.01)


def test_tfidf_and_word_vectors_each_work_alone(tmp_path):
    fillers = "".join(f"filler{number} 0 0 0 1\n" for number in range(997))
    (tmp_path / "words.txt").write_text(f"999 4\ncommon 1 0 0 0\n{fillers}rare 1 1 0 0\n")
    found = {}
    for encoder in ("word_vectors", "plain_vectors", "tfidf"):
        spec = TextModality(encoder=encoder, vectors=str(tmp_path / "words.txt"), dimensions=4)
        (backbone := TextBackbone("notes", spec, tmp_path)).fetch()
        found[encoder] = backbone.load()(["common rare rare"])[0, :4]
    plain = np.array([1 + 2**0.5, 2**0.5, 0, 0])
    assert found["plain_vectors"] == pytest.approx(plain / np.linalg.norm(plain), abs=1e-3)
    assert found["word_vectors"][1] > found["plain_vectors"][1] + 0.05
    assert np.flatnonzero(found["tfidf"]).tolist() == [1, 999 % 4] and found["tfidf"][3] > 3 * found["tfidf"][1]
