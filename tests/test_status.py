"""`status` at a server and at a site, watched in a real browser during a real run."""

import json
import logging
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from html import unescape
from http.client import HTTPConnection

import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

from faults import forked
from fedward import progress, startup
from fedward_deploy.simulate import free_port
from harness import Network, summary
from operators import server, site, until

CHROMIUM = shutil.which("chromium")


class Page:
    def __init__(self, start, package, folder):
        self.port = free_port()
        self.log = start(package, "status", "--dir", folder, "--http", self.port)[1]
        until(self.answers)

    def answers(self):
        with suppress(ConnectionError):
            return self.get("/")

    def get(self, path, method="GET", **headers):
        connection = HTTPConnection("127.0.0.1", self.port)
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()

    def metrics(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}

    def text(self, profile=None):
        """As a browser has it, if there is one and it is given a folder for its profile."""
        html = self.get("/")[1]
        if profile and CHROMIUM:
            options = "--headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking --dump-dom"
            command = [CHROMIUM, *options.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
            command += [f"--user-data-dir={profile}", f"http://127.0.0.1:{self.port}/"]
            html = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
        return " ".join(unescape(re.sub(r"<[^>]*>", " ", html.partition("<body>")[2])).split())


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return Network.ms(tmp_path_factory.mktemp("watched"), sites=2, patients=50)


def test_both_pages_follow_a_run_from_before_its_start_to_its_reports(network, tmp_path):
    assert "There is no run yet" in server(network, "status")
    assert "Budget used: epsilon 0.00, of a cap of 8" in site(network, "site-01", "status")
    with ExitStack() as stack:

        def start(package, *arguments):
            log = tmp_path / f"{len(list(tmp_path.glob('*.log')))}.log"
            log.touch()
            stack.callback(forked.kill, process := forked.start(package, arguments, log))
            return process, log

        centre = Page(start, "fedward_server", network.server.path)
        own = Page(start, "fedward_client", network.root / "site-01")
        assert centre.metrics()["fedward_running",] == own.metrics()["fedward_running",] == 0

        start("fedward_client", "run", "--dir", network.root / "site-01", "--stay")
        until(lambda: "The server does not answer." in own.text())
        running, log = start("fedward_server", "run", "--dir", network.server.path, "ms")
        until(lambda: "site-01 connected site-02" in centre.text())
        shown = centre.text(tmp_path / "profile")
        assert "Step Admitting sites" in shown and "Round 0 of 2 done" in shown
        assert "site-01 connected site-02 absent It is not connected." in shown
        assert list(json.loads(server(network, "status", "--json"))["awaited"]) == ["site-02"]
        until(lambda: own.metrics()["fedward_connected", "ms"])

        start("fedward_client", "run", "--dir", network.root / "site-02")
        running.join(600)
        assert re.search(r"^\d{4}-\d\d-\d\dT[\d:]{8}[+-]\d{4} INFO Round 2/2", log.read_text(), re.MULTILINE)
        (results,) = network.server.runs("ms").iterdir()
        spent, link = summary(results)["privacy"]["epsilon"], f"/runs/ms/{results.name}/report.html"
        assert f"{results.name} finished {spent:.2f} open" in centre.text()
        assert f'href="{link[1:]}"' in centre.get("/")[1]
        assert centre.get(link) == (200, (results / "report.html").read_text())
        assert centre.metrics()["fedward_runs", "finished", "ms"] == 1

        until(lambda: "needs the key" in own.text())
        assert own.metrics()["fedward_epsilon_spent", "patients"] == pytest.approx(spent, rel=0.05)
        key = re.search(r"\?key=\S+", own.log.read_text())[0]
        assert key not in own.get("/")[1] and link[1:] + key in own.get(f"/{key}")[1]
        assert [own.get(link + given)[0] for given in ("", "?key=wrong", "?key=%C3%A9", key)] == [403, 403, 403, 200]

        ids = set(pd.read_csv(network.root / "visits.csv")["patient_id"])
        for page in (centre, own):
            assert not any(id_ in page.get("/")[1] + page.get("/metrics")[1] for id_ in ids)
            assert page.get("/", "POST")[0] == 405
            assert page.get("/", Host="elsewhere.example")[0] == 400
            for path in ("/server.json", "/tls.key", "/runs/../../report.html", "/runs/ms/none/report.html"):
                assert page.get(path + key)[0] == 404


def test_a_wrong_address_or_folder_is_named(network, tmp_path):
    assert "HOST:PORT" in server(network, "status", "--http", "70000", ok=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen on" in server(network, "status", "--http", taken.getsockname()[1], ok=False)
    assert "not a site's folder" in site(network, "nowhere", "status", ok=False)


def test_long_work_is_logged_as_a_share_or_drawn_as_a_bar(monkeypatch, caplog, capsys):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    with caplog.at_level(logging.INFO, "fedward"):
        assert [len(progress.under_way) for _ in progress.track("abcd", "Reading")] == [1] * 4
        assert [line.partition(",")[0] for line in caplog.messages] == ["Reading: 25%", "Reading: 50%", "Reading: 75%"]
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
        monkeypatch.setenv("TERM", "xterm")
        assert list(progress.track("abcd", "Drawing")) == list("abcd")
    assert "Drawing" in capsys.readouterr().err and len(caplog.messages) == 3 and not progress.under_way


def test_windows_and_an_unknown_log_level_are_refused_at_once(monkeypatch):
    monkeypatch.setenv("FEDWARD_LOG_LEVEL", "loud")
    with pytest.raises(SystemExit, match="Choose from DEBUG"):
        startup.start_process()
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="WSL 2 or in Docker"):
        startup.start_process()
