"""`docker compose up` in a new checkout. The tests share one first `up`, which is held until they have looked."""

import json
import os
import re
import shutil
import subprocess
import threading

import pytest
from engine import PROJECT, ROOT, docker, inspect, run, until

from harness import summary

SITES = [f"site-{number:02}" for number in range(1, 11)]
OWNER = 4321 if os.geteuid() == 0 else os.geteuid()
DIAL = "import socket, sys; socket.create_connection((sys.argv[1], int(sys.argv[2])), 5)"


def container(service):
    return f"{PROJECT}-{service}-1"


def with_filter(condition):
    return set(docker("ps", "--format={{.Names}}", f"--filter=name={PROJECT}", f"--filter={condition}").split())


class Demo:
    def __init__(self, folder, env):
        self.folder, self.env, self.memory = folder, env | {"ROUNDS": "2", "PATIENTS": "400"}, []

    def compose(self, *arguments, ok=True, **env):
        return docker("compose", *arguments, ok=ok, cwd=self.folder, env=self.env | env)

    def start(self):
        with (self.folder / "up.log").open("w") as log:
            options = {"cwd": self.folder, "env": os.environ | self.env, "stdout": log, "stderr": log}
            self.up = subprocess.Popen(["docker", "compose", "up"], stdin=subprocess.DEVNULL, **options)
        threading.Thread(target=self.watch_memory, daemon=True).start()
        until(lambda: container(SITES[-1]) in with_filter("status=running"), self.up)
        docker("pause", container(SITES[-1]))  # the server waits for it
        until(lambda: with_filter("health=healthy") >= set(map(container, ["server", *SITES[:-1]])), self.up)

    def finish(self):
        if with_filter("status=paused"):
            docker("unpause", container(SITES[-1]))
        assert self.up.wait(1200) == 0

    def watch_memory(self):
        while self.up.poll() is None:
            command = "docker", "stats", "--no-stream", "--format={{.Name}} {{.MemUsage}}"
            found = re.findall(
                rf"{PROJECT}\S+ ([\d.]+)([MG])iB", subprocess.run(command, capture_output=True, text=True).stdout
            )
            self.memory.append(sum(float(size) * 2 ** {"M": 20, "G": 30}[unit] for size, unit in found))

    def exit_codes(self):
        until(lambda: not with_filter("status=running"))  # `up` is not attached to the sites
        states = [inspect(container(service))["State"] for service in ("setup", "server", *SITES, "results")]
        return {(state["Status"], state["ExitCode"]) for state in states}

    def cohort(self):
        docker("cp", f"{container('site-01')}:/demo/site-01/ms-data/visits.csv", self.folder / "visits.csv")
        return (self.folder / "visits.csv").read_text()


@pytest.fixture(scope="module")
def demo(settings, tmp_path_factory):
    demo = Demo(tmp_path_factory.mktemp("checkout"), settings)
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (demo.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, demo.folder / name)
    run("chown", "-R", OWNER, demo.folder)
    try:
        demo.start()
        yield demo
    finally:
        print((demo.folder / "up.log").read_text()[-8000:])
        demo.compose("down", "--volumes", "--timeout=1")


def test_a_site_reaches_the_server_and_no_other_site(demo):
    (target,) = inspect(container("site-02"))["NetworkSettings"]["Networks"].values()
    listen = "import socket, time; s = socket.create_server(('', 8000)); open('/tmp/up', 'w'); time.sleep(600)"
    docker("exec", "--detach", container("site-02"), "python", "-c", listen)
    until(lambda: "up" in docker("exec", container("site-02"), "ls", "/tmp").split(), demo.up)
    docker("exec", container("server"), "python", "-c", DIAL, target["IPAddress"], 8000)
    for site in ("site-01", "site-05"):
        docker("exec", container(site), "python", "-c", DIAL, "server", 9443)
        failure = docker("exec", container(site), "python", "-c", DIAL, target["IPAddress"], 8000, ok=False)
        assert "timed out" in failure or "unreachable" in failure


def test_each_site_has_a_closed_network_with_the_server_alone(demo):
    for site in SITES:
        (name,) = inspect(container(site))["NetworkSettings"]["Networks"]
        network = json.loads(docker("network", "inspect", name))[0]
        assert network["Internal"]
        assert {each["Name"] for each in network["Containers"].values()} == {container(site), container("server")}


def test_a_container_sees_only_its_own_files_and_is_not_root(demo):
    for service in ("server", *SITES[:-1]):
        mounts = inspect(container(service))["Mounts"]
        assert [mount["Name"] for mount in mounts if mount["Type"] != "tmpfs"] == [f"{PROJECT}_{service}"]
        user, *files = docker("exec", container(service), "sh", "-c", "id -u; find /demo -type f").split()
        assert user != "0"
        assert {path.split("/")[2] for path in files} == {service}
        modality = [] if service == "server" else [("notes", "images", "signals")[SITES.index(service) // 3], "visits"]
        tables = {path.split("/")[-1].removesuffix(".csv") for path in files if path.endswith(".csv")}
        assert tables == set(modality)


def test_a_second_set_up_leaves_a_running_demo_alone(demo):
    before = demo.cohort()
    assert "Another fedward process" in demo.compose("run", "--rm", "--pull=never", "setup", ok=False)
    assert demo.cohort() == before


def test_both_studies_end_in_reports_that_the_user_owns_within_8_gb(demo):
    demo.finish()
    assert demo.exit_codes() == {("exited", 0)}
    (out,) = (demo.folder / "runs").iterdir()
    for study in ("ms", "glaucoma"):
        found = summary(out / study)
        assert (found["rounds_completed"], found["sites"], found["synthetic"]) == (2, 10, True)
        assert (out / study / "report.html").is_file() and (out / study / "model" / "model.json").is_file()
    assert {path.stat().st_uid for path in [out.parent, *out.parent.rglob("*")]} == {OWNER}
    shown = (demo.folder / "up.log").read_text().splitlines()
    assert len(shown) < 300 and sum(f"Report: runs/{out.name}/" in line for line in shown[-12:]) == 2
    print(f"Peak memory: {max(demo.memory) / 1e9:.1f} GB")
    assert 1e9 < max(demo.memory) < 8e9


def test_another_up_has_a_new_cohort_and_folder(demo):
    demo.finish()
    before = demo.cohort()
    demo.compose("up", STUDY="ms", ROUNDS="1")
    assert demo.exit_codes() == {("exited", 0)}
    _, second = sorted((demo.folder / "runs").iterdir())
    assert [path.name for path in second.iterdir()] == ["ms"]
    assert summary(second / "ms")["rounds_completed"] == 1
    assert demo.cohort() != before


def test_an_unknown_study_is_named(demo):
    assert "STUDY is 'gout'" in demo.compose("run", "--rm", "--pull=never", "setup", ok=False, STUDY="gout")


def test_the_gpu_overlay_builds_cuda_torch_and_mixes_cpu_and_gpu_sites():
    files = "-f", "docker-compose.yml", "-f", "deploy/gpu.yml"
    services = json.loads(docker("compose", *files, "config", "--format=json", cwd=ROOT))["services"]
    assert services["setup"]["build"]["args"] == {"TORCH_INDEX": ""}
    assert {service["image"] for service in services.values()} == {"fedward:cuda"}
    assert [name for name in SITES if "deploy" in services[name]] == SITES[3:6]
