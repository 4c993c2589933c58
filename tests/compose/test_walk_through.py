"""The numbered steps of the coordinator's and the hospital's pages, typed as they are written.

Each party is a container with its own address, no volume and no internet. Files travel by copy, as they would by mail.
"""

import json
import re
import subprocess
from contextlib import ExitStack

from engine import PROJECT, ROOT, docker, inspect, succeeds, until

from harness import ms_data

HOSPITALS = ["north", "south", "west"]


def steps(page):
    sections = re.findall(r"^### (\d+)\. (.*?)(?=^#+ |\Z)", (ROOT / "docs" / page).read_text(), re.M | re.S)
    return {int(number): "".join(re.findall(r"```sh\n(.*?)```", text, re.S)) for number, text in sections}


class Party:
    def __init__(self, name, page, image, folder, stack, *options):
        self.name, self.steps, self.folder, self.container = name, steps(page), folder, f"{PROJECT}-{name}"
        self.log = folder / f"{name}.log"
        docker("run", "-d", "--init", "--name", self.container, "--network", PROJECT, *options, image, "sleep", "1h")
        stack.callback(docker, "rm", "--force", self.container)

    def begin(self, number, *, typed="", **placeholders):
        script = self.steps.pop(number)
        placeholders |= {"north": self.name} if self.name in HOSPITALS else {}
        for placeholder, value in placeholders.items():
            script = script.replace(placeholder, value)
        with self.log.open("w") as log:
            command = "docker", "exec", "-i", self.container, "sh", "-ec", script
            self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, text=True)
        with self.process.stdin as keyboard:
            keyboard.write(typed)
        return self

    def end(self):
        assert self.process.wait(1200) == 0, self.log.read_text()
        return self.log.read_text()

    def send(self, path, to, folder):
        docker("cp", f"{self.container}:/work/{path}", letter := self.folder / path.split("/")[-1])
        to.receive(letter, folder)

    def receive(self, file, folder):
        file.chmod(0o644)
        docker("exec", "--user=root", self.container, "mkdir", "-p", folder)
        docker("cp", file, f"{self.container}:{folder}")


def test_the_two_pages_end_in_a_model_at_every_site(image, tmp_path):
    with ExitStack() as stack:
        docker("network", "create", "--internal", PROJECT)
        stack.callback(docker, "network", "rm", PROJECT)
        server = Party("coordinator", "coordinator.md", image, tmp_path, stack, "--network-alias=fedward.example.org")
        sites = [Party(name, "hospital.md", image, tmp_path, stack) for name in HOSPITALS]
        described = [inspect(party.container) for party in (server, *sites)]
        assert not any(each["Mounts"] for each in described)
        assert len({each["NetworkSettings"]["Networks"][PROJECT]["IPAddress"] for each in described}) == 4
        for size, site in enumerate(sites, 15):
            site.receive(ms_data(tmp_path, size), "/data")

        def at_sites(number, **options):
            return [site.end() for site in [site.begin(number, **options) for site in sites]]

        server.begin(1).end()
        at_sites(2)
        for site in sites:
            site.send(f"site/{site.name}.request.json", server, "/work/requests")
        fingerprint = re.search(r"Fingerprint (\S+)", server.begin(3).end())[1]
        for site in sites:
            server.send(f"server/kits/ms/{site.name}.kit", site, "/work")
        at_sites(4, typed="y\nn\n", FINGERPRINT=fingerprint)
        server.begin(5)
        until(lambda: "Listening" in server.log.read_text(), server.process)
        for site in sites:
            site.begin(6)
        until(lambda: server.process.poll() is not None, *(site.process for site in sites))
        assert "passed" in server.end()
        server.begin(7).end()
        for site in sites:
            assert "FAILED" not in site.end()
        for ledger in at_sites(8):
            assert "finished  epsilon 3.00" in ledger

        assert not any(party.steps for party in (server, *sites))
        found = json.loads(docker("exec", server.container, "sh", "-c", "cat server/runs/ms/2*/summary.json"))
        assert (found["site_names"], found["synthetic"], found["test"]["exact"]) == (HOSPITALS, False, False)
        for site in sites:
            assert succeeds("docker", "exec", site.container, "grep", "-q", "^patient_id,visit_date,risk", "risks.csv")
