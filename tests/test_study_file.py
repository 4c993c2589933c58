import ast
from pathlib import Path

import pytest

from fedward.errors import FedwardError
from fedward.study.load import load_study, parse_study, presets

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("study", [*presets(), *sorted(ROOT.glob("examples/*.yaml"))], ids=str)
def test_a_study_survives_being_stored(study):
    loaded = load_study(study)
    assert parse_study(loaded.model_dump(mode="json"), "stored") == loaded


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("privacy: {epsilom: 1}", "privacy: unknown key 'epsilom'. Did you mean 'epsilon'"),
        ("trainig: {}", "Did you mean 'training'"),
        ("privacy: {epsilon: -1}", "privacy.epsilon: Input should be greater"),
        ("privacy: {epsilon: .nan}", "privacy.epsilon"),
        ("privacy: {epsilon: }", "write `null`"),
        ("privacy:\n  epsilon:\n", "write `null`"),
        ("training: {rounds: 500}", "above max_rounds"),
        ("title: a\ntitle: b", "line 3: not valid YAML: 'title' is given twice"),
        ("a: &a [1]\nb: [*a, *a]", "aliases"),
        ("a: " + "[" * 5000, "levels"),
        ("name: ../up", "name: String should match"),
        ("#" * 300_000, "larger than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_study_file_gets_a_message_that_names_the_cause(tmp_path, text, message):
    (path := tmp_path / "study.yaml").write_text(f"extends: ms\n{text}")
    with pytest.raises(FedwardError, match=message) as error:
        load_study(path)
    assert str(path) in str(error.value)


def test_overrides_change_one_key_and_keep_the_rest():
    study = load_study("ms", ["privacy.epsilon=null", "privacy.delta=1e-6", "training.pgd.radius=0.2"])
    assert (study.privacy.epsilon, study.privacy.delta, study.training.pgd.radius) == (None, 1e-6, 0.2)
    assert study.training.pgd.steps == load_study("ms").training.pgd.steps


def test_an_empty_override_does_not_switch_privacy_off():
    with pytest.raises(FedwardError, match="key=value"):
        load_study("ms", ["privacy.epsilon="])


@pytest.mark.parametrize(
    ("folder", "barred"),
    [
        ("common", {"fedward_proto", "fedward_server", "fedward_client", "fedward_deploy", "flwr", "grpc"}),
        ("proto", {"fedward_server", "fedward_client", "fedward_deploy"}),
        ("server", {"fedward_client", "fedward_deploy", "flwr"}),
        ("client", {"fedward_server", "fedward_deploy", "flwr"}),
    ],
)
def test_imports_point_one_way(folder, barred):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                assert not {module.split(".")[0] for module in modules} & {*barred, "pickle"}, path


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ([], 3),
        (["clip=1", "local_steps=3"], 0.5),
        (["clip=null"], 0.5),
        (["proximal_mu=2"], 0.25),
        (["optimiser=adam"], 0.01),
        (["clip=1", "learning_rate=3"], 3),
    ],
)
def test_the_default_learning_rate_follows_the_other_settings_and_is_then_fixed(settings, rate):
    study = load_study("ms", [f"training.{setting}" for setting in settings])
    assert study.training.learning_rate == pytest.approx(rate)
    assert type(study).parse(study.model_dump(mode="json"), "stored") == study
