"""The compose files of a real server and a real site, joined by a port that is published on loopback."""

import json
import os
from contextlib import ExitStack

from engine import PROJECT, ROOT, docker, inspect, run

from fedward_deploy.simulate import free_port
from harness import SMALL_MS, ms_data, summary

OWNER = 4321 if os.geteuid() == 0 else os.geteuid()


def test_a_site_and_a_server_train_from_their_own_compose_files(image, tmp_path):
    for name in ("server", "site", "data"):
        (tmp_path / name).mkdir()
    ms_data(tmp_path / "data", 30)
    run("chown", "-R", OWNER, tmp_path)
    (tmp_path / "loopback.yml").write_text("services: {site: {network_mode: host}}")
    address = f"127.0.0.1:{free_port()}"
    env = {"FEDWARD_IMAGE": image, "FEDWARD_USER": str(OWNER), "FEDWARD_DATA": str(tmp_path / "data")}
    env |= {"STUDY": "ms", "PORT": address}

    def compose(party, *arguments):
        files = "-f", ROOT / f"deploy/{party}.yml", *["-f", tmp_path / "loopback.yml"] * (party == "site")
        own = env | {"FEDWARD_HOME": str(tmp_path / party)}
        return docker("compose", "-p", f"{PROJECT}-host-{party}", *files, *arguments, env=own)

    def typed(party, verb, *arguments):
        program = "fedward-client" if party == "site" else "fedward-server"
        return compose(party, "run", "--rm", party, program, verb, "--dir", party, *arguments)

    with ExitStack() as stack:
        for party in ("server", "site"):
            stack.callback(compose, party, "down", "--timeout=1")
        typed("server", "init", "--address", address)
        typed("site", "init", "--name", "north")
        run("cp", tmp_path / "site/site/north.request.json", tmp_path / "server")
        typed("server", "enroll", "ms", "north.request.json", *(f"--set={setting}" for setting in SMALL_MS))
        run("cp", tmp_path / "server/server/kits/ms/north.kit", tmp_path / "site")
        typed("site", "join", "north.kit", "--data", "/data/visits.csv", "--yes")
        compose("site", "up", "--wait")
        compose("server", "up", "--exit-code-from=server")
        site = inspect(f"{PROJECT}-host-site-site-1")
        assert site["State"]["Running"]
        assert {mount["Destination"] for mount in site["Mounts"] if not mount["RW"]} == {"/data"}
    (results,) = (tmp_path / "site/site/runs/ms").iterdir()
    assert summary(results)["rounds_completed"] == 2
    assert results.stat().st_uid == OWNER


def test_the_gpu_overlay_of_a_site_reserves_a_gpu(tmp_path):
    env = {"FEDWARD_USER": "1", "FEDWARD_HOME": str(tmp_path), "FEDWARD_DATA": str(tmp_path)}
    files = "-f", "deploy/site.yml", "-f", "deploy/site-gpu.yml"
    site = json.loads(docker("compose", *files, "config", "--format=json", cwd=ROOT, env=env))["services"]["site"]
    assert site["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
