"""Every command in the README and docs/, at a small size, on the shipped presets and made-up data.

A `fedward` command runs as it is written, with options added that shrink it. A server's or a site's depends on those
before it, so the walks below hold them, and each documented one must be there with all its options.
"""

import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import executables
from faults import forked
from fedward.diseases.glaucoma import synth as glaucoma
from fedward.diseases.ms import synth as ms
from fedward.study.load import load_study
from fedward_deploy.api import load_model
from fedward_deploy.simulate import free_port
from harness import SMALL_MS, summary

ROOT = Path(__file__).parents[1]
COMMAND = r"fedward(?:-server|-client)? +[a-z].*"
PLACEHOLDERS = {"STUDY": "ms", "MODEL_DIR": "runs/ms/model", "PATH": "visits.csv", "DIR": "out"}
PLACEHOLDERS |= {"/data/visits.csv": "visits.csv", "other-hospital.csv": "visits.csv"}
PLACEHOLDERS |= {"site/runs/ms/*/model": "runs/ms/model"}
PATIENTS = 40
SMALL_VERTICAL = ["alignment.max_patients=60", "alignment.max_samples=60", "fusion.training.rounds=1"]
THREE_SITES = "sites=[{holds: [notes, signals]}, {holds: [images]}, {holds: [labels]}]"
# The network of the glaucoma preset stands in for larger ones, so that nothing more is downloaded.
USUAL_IMAGES = {"kind": "image", "reference": "synthetic:glaucoma"}

# A line that ends in & runs beside the next. `smaller` adds `--yes` to `join`.
TASKS = "--task train --task describe --task validate"
JOIN = f"""
fedward-client join --dir north server/kits/ms/north.kit --data visits.csv --fingerprint FINGERPRINT --runs 3
fedward-client join --dir south server/kits/ms/south.kit --data south.csv --runs 3 --allow-shared-noise {TASKS}
"""
HORIZONTAL = f"""
fedward-server init --dir server --address ADDRESS
fedward-client init --dir north --name north
fedward-client init --dir south --name south
fedward-client init --dir east --name east
fedward-server enroll --dir server ms north/north.request.json south/south.request.json east/east.request.json
fedward-server enroll --dir server ms --remove east
fedward-server enroll --dir server ms --set privacy.epsilon=1 --patients 120
fedward-server revoke --dir server ms south
fedward-server renew --dir server ms south --reinstate
{JOIN}
fedward-server renew --dir server ms north
fedward-client renew --dir north server/kits/ms/north.kit
fedward-server run --dir server ms --rehearse --listen ADDRESS &
until fedward-server status --dir server
fedward-server status --dir server --json
fedward-server status --dir server --http PORT &
fedward-client status --dir north --http SITE_PORT &
fedward-client status --dir north --json
fedward-client check --dir north
fedward-client run --dir north --device cpu &
fedward-client run --dir south &
wait fedward-server run
fedward-server describe --dir server ms --new-run --abandon
fedward-server run --dir server ms
fedward-server validate --dir server ms --model MODEL
fedward-server run --dir server ms --new-run
fedward-server run --dir server ms --new-run --from last
wait fedward-client run
fedward-client ledger --dir north --log
fedward-client ledger --dir north --patient P01
fedward-client catch-up --dir north
fedward-client exclude --dir north P01
fedward-client init --dir north-again --name north --replaces north
"""
VERTICAL = """
fedward demo glaucoma --out .
fedward-client queue --dir sites/site-03 ids.csv --sensitivity 0.95
fedward-client run --dir sites/site-01 &
fedward-client run --dir sites/site-02 &
fedward-client run --dir sites/site-03 &
fedward-server screen --dir server glaucoma --prevalence 0.03
wait fedward-client
fedward-client queue --dir sites/site-03 ids.csv --replace
fedward-server screen --dir server glaucoma --stay --deadline 60 --prevalence 0.03 &
fedward-client run --dir sites/site-01 --stay &
fedward-client run --dir sites/site-02 --stay &
fedward-client run --dir sites/site-03 &
wait fedward-client run --dir sites/site-03
"""


def commands_in(page):
    """From code blocks and code spans. The coordinator's table leaves out the name of its executable."""
    parts = re.split(r"^ *```.*\n", page, flags=re.MULTILINE)
    blocks, prose = "".join(parts[1::2]).replace("\\\n", " "), "".join(parts[::2])
    found = re.findall(rf"(?:^|\s)({COMMAND})", re.sub(r"(^|\s)#.*", "", blocks), re.MULTILINE)
    found = [line for line in found if not re.match(r"fedward +fedward", line)]
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]
    found += [span for span in spans if re.fullmatch(COMMAND, span)]
    if table := re.search(r"Each command below follows `(fedward[\w-]*)`(.*?\|\n\n)", prose, re.DOTALL):
        cells = re.findall(r"^\|[^|]*\|([^|]*)\|", table[2], re.MULTILINE)
        found += [f"{table[1]} {span}" for cell in cells for span in re.findall(r"`([^`]+)`", cell)]
    return [shlex.join(PLACEHOLDERS.get(word, word) for word in shlex.split(line)) for line in found]


def stands_alone(command):
    """Unlike a mere mention, such as `fedward privacy`, it has something to work on."""
    program, _, *rest = shlex.split(command)
    return program == "fedward" and bool(rest) and not rest[0].startswith("-")


def form(command):
    program, name, *rest = shlex.split(command.removeprefix("until "))
    return {f"{program} {name}", *(word for word in rest if word.startswith("--"))}


def not_run(commands):
    run = [form(line) for line in [*filter(stands_alone, commands), *(HORIZONTAL + VERTICAL).splitlines()] if line]
    return [command for command in commands if not any(form(command) <= other for other in run)]


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DOCUMENTED = sorted({command for page in PAGES for command in commands_in(page.read_text())})


def settings(*lines):
    return [word for line in lines for word in ("--set", line)]


def smaller(name, study):
    """The options that shrink a command. A later option overrides an earlier one."""
    if name in ("simulate", "demo", "audit", "enroll"):
        chosen = load_study(study if study.endswith(("ms", "paper", "glaucoma")) else ROOT / study)
        if chosen.kind == "horizontal":
            options = settings(*SMALL_MS) + (["--sites", "2"] if name == "simulate" else [])
        else:
            options = settings(*SMALL_VERTICAL, "training.rounds=1", *([THREE_SITES] if len(chosen.sites) > 4 else []))
        if chosen.training.local_epochs:
            options += settings("training.local_epochs=1", "augmentation.epochs=1", "augmentation.critic_steps=1")
        if chosen.joint:
            options += settings("fusion.training.local_epochs=1")
        if name == "demo":
            options += ["--patients", str(PATIENTS), "--rounds", "1"]
        return options + (["--trials", "20"] if name == "audit" else [])
    return {"synth": ["--patients", "5", "--out", "made"], "experiment": ["--reduced"], "join": ["--yes"]}.get(name, [])


class Shell:
    """Runs commands in one folder. Each must succeed, with no traceback."""

    def __init__(self, folder, stack):
        self.folder, self.stack, self.started = folder, stack, 0
        self.words = {"ADDRESS": f"localhost:{free_port()}", "PORT": str(free_port()), "SITE_PORT": str(free_port())}

    def start(self, command):
        program, name, *rest = (self.words.get(word, word) for word in shlex.split(command))
        study = rest[2] if name == "enroll" else rest[0]
        self.started += 1
        log = self.folder / f"{self.started}-{name}.log"
        arguments = [name, *rest, *smaller(name, study)]
        process = executables.start(program, arguments, log, self.folder)
        self.stack.callback(forked.kill, process)
        return command, process, log

    def finish(self, command, process, log):
        process.join(600)
        output = log.read_text()
        executables.checked(process.exitcode, f"{command}\n{output}")
        if fingerprint := re.search(r"^Fingerprint (\S+)$", output, re.MULTILINE):
            self.words["FINGERPRINT"] = fingerprint[1]
        if model := re.search(r"^Model: +(\S+)$", output, re.MULTILINE):
            self.words["MODEL"] = model[1]
        return output

    def run(self, command):
        return self.finish(*self.start(command))

    def walk(self, script):
        """`wait PROGRAM` ends those that run beside. `until` repeats a command while the last of them starts."""
        beside = []
        for line in filter(None, script.splitlines()):
            if line.endswith("&"):
                beside.append(self.start(line.removesuffix("&")))
            elif line.startswith("wait "):
                for job in [job for job in beside if job[0].startswith(line.removeprefix("wait "))]:
                    self.finish(*job)
            elif line.startswith("until "):
                while True:
                    job = self.start(line.removeprefix("until "))
                    job[1].join()
                    if not beside[-1][1].is_alive() or "No server" not in job[2].read_text():
                        break
                self.finish(*job)
            else:
                self.run(line)


def made_up(spec, rng, rows):
    return np.abs(rng.normal(0, 0.5, rows)) * spec.scale + spec.centre


def write_examples(folder):
    """The shipped studies and experiments, each of the latter cut to its first and last arms."""
    shutil.copytree(ROOT / "examples", folder)
    for path in folder.rglob("*.yaml"):
        fields = yaml.safe_load(path.read_text())
        if "images" in fields.get("modalities", ()):
            fields["modalities"]["images"] = USUAL_IMAGES
        if "arms" in fields:
            first, *_, last = fields["arms"].items()
            fields["arms"] = dict([first, last])
            for arm in fields["arms"].values():
                arm |= {"grid": {key: values[:1] for key, values in arm.get("grid", {}).items()}}
        path.write_text(yaml.safe_dump(fields, sort_keys=False))


def write_outside_data(folder):
    """In the shape that the examples' scripts give the public data sets."""
    rng, ids = np.random.default_rng(0), pd.DataFrame({"patient_id": range(PATIENTS)})
    study = load_study(ROOT / "examples/pbcseq.yaml")
    visits = ids.rename(columns={"patient_id": "id"}).assign(futime=rng.integers(400, 2000, PATIENTS))
    visits = visits.assign(status=rng.choice([0, 2], PATIENTS)).merge(pd.DataFrame({"day": [0, 180, 360]}), "cross")
    values = {name: made_up(spec, rng, len(visits)) for name, spec in study.features.items()}
    visits.assign(**values | {"ascites": 0, "edema": 0}).to_csv(folder / "pbcseq.csv", index=False)

    glaucoma.write(folder / "drawn", patients=8, seed=0)
    for name in ("kim2017", "grape", "acrima"):
        study, out = load_study(ROOT / f"examples/{name}.yaml"), folder / "data" / name
        photographs = [
            f"images/{path.name}" for path in shutil.copytree(folder / "drawn/images", out / "images").iterdir()
        ]
        keys = ids.assign(**{study.sample_key: "OD"}) if study.sample_key else ids
        keys.assign(label=ids.index % 2).to_csv(out / "labels.csv", index=False)
        for part, spec in study.modalities.items():
            if spec.kind == "image":
                columns = {"path": rng.choice(photographs, PATIENTS)}
            else:
                numbers = spec.channels if spec.kind == "signal" else spec.numeric
                columns = {"time": 1} | {column: made_up(one, rng, PATIENTS) for column, one in numbers.items()}
            keys.assign(**columns).to_csv(out / f"{part}.csv", index=False)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    ms.write(folder / "visits.csv", patients=60)
    ms.write(folder / "south.csv", patients=60, seed=1)
    (folder / "ids.csv").write_text("patient_id\nP000001\nP000002\n")
    (folder / "ms-strict.yaml").write_text(
        re.search(r"```yaml\n(.*?)```", (ROOT / "docs/studies.md").read_text(), re.S)[1]
    )
    write_examples(folder / "examples")
    write_outside_data(folder)
    return folder


@pytest.fixture(scope="module")
def trained(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with ExitStack() as stack:
        Shell(folder, stack).run(f"fedward simulate ms --data {files / 'visits.csv'} --out runs/ms")
    return folder / "runs"


@pytest.fixture
def shell(files, tmp_path):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    with ExitStack() as stack:
        yield Shell(tmp_path, stack)


def test_no_documented_command_is_left_out():
    assert {form(command) >= {"fedward audit"} for command in DOCUMENTED} == {True, False}
    assert not not_run(DOCUMENTED)


def test_a_command_that_the_docs_gain_is_noticed():
    page = "Try `fedward-client\nledger --new`.\n```sh\n$ fedward-server novel \\\n  --dir D  # fedward does it\n```\n"
    assert not_run(commands_in(page)) == ["fedward-server novel --dir D", "fedward-client ledger --new"]


@pytest.mark.parametrize("command", list(filter(stands_alone, DOCUMENTED)), ids=lambda command: command[8:70])
def test_a_documented_command_runs(command, shell, request):
    words = shlex.split(command)
    if "runs/ms/model" in words:
        (shell.folder / "runs").symlink_to(request.getfixturevalue("trained"))
    if "--mapping" in words:
        (shell.folder / "mapping.yaml").write_text("columns: {edss: edss}")
    assert shell.run(command)
    if "--out" in words and words[1] != "synth":
        assert (shell.folder / words[words.index("--out") + 1]).exists()


def test_the_small_runs_train_the_deep_path(trained):
    assert load_model(trained / "ms/model").study.model.deep_weight > 0


def test_the_coordinators_and_the_hospitals_pages(shell):
    shell.walk(HORIZONTAL)
    rehearsal_and_runs = [summary(model.parent) for model in shell.folder.glob("server/runs/ms/*/model")]
    assert [run["sites"] for run in rehearsal_and_runs] == [2] * 4


def test_a_screening_with_the_glaucoma_preset(shell):
    shell.walk(VERTICAL)
    assert list(shell.folder.glob("sites/site-03/**/screenings/*.csv"))
