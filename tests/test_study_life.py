"""A study from its first kit to its last withdrawal, through the commands that operators type."""

import json
import select
import socket
import socketserver
import threading
import time
import zipfile
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from fedward.crypto import certificates
from fedward.enrolment.kit import Kit, split_address
from fedward.enrolment.kit_signature import signed
from fedward.errors import FedwardError
from fedward.files import exclusive
from fedward.inputs.embedded import _patient_cache
from fedward.samples import Samples
from fedward.status.live import read_status
from fedward_client import preflight
from fedward_client.sources import SiteData
from fedward_client.storage.folder import SiteFolder
from fedward_client.storage.patient_files import read_list
from fedward_proto import link
from fedward_server.checkpoint import FILE, Checkpoint
from harness import Network, summary
from operators import join, kit_of, running, server, site, spent, train_until, until


def newcomer(network, name, like="site-01"):
    network.sites[name], network.shards[name] = SiteFolder.create(network.root / name, name), network.shards[like]
    return network.sites[name].request


def rewritten(kit, change):
    """A copy of a kit after `change` has edited its fields and its other files."""
    with zipfile.ZipFile(kit) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    change(fields := json.loads(files["kit.json"]), files)
    with zipfile.ZipFile(copy := kit.with_suffix(".copy"), "w") as archive:
        for name, content in (files | {"kit.json": json.dumps(fields)}).items():
            archive.writestr(name, content)
    return copy


def with_certificate(network, name, *, days):
    folder, keys = network.sites[name], network.server.keys
    issued = certificates.site_certificate(keys.authority_key, certificates.public_key(folder.tls_key), name, days=days)
    approval = folder.approval("ms")
    folder.approve(approval.model_copy(update={"kit": approval.kit.model_copy(update={"certificate": issued})}))


@contextmanager
def proxy(allowed):
    """An HTTP proxy that opens tunnels to one address, and lists what it was asked."""
    asked = []

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            asked.append(self.rfile.readline().decode().split()[:2])
            while self.rfile.readline().strip():
                pass
            if asked[-1] != ["CONNECT", allowed]:
                return self.wfile.write(b"HTTP/1.0 403 Forbidden\r\n\r\n")
            with suppress(OSError), socket.create_connection(split_address(allowed)) as far:
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                other = {far: self.connection, self.connection: far}
                while chunk := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[ready].sendall(chunk)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as listener:
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_address[1]}", asked
        finally:
            listener.shutdown()


@pytest.fixture
def network(tmp_path):
    return Network.ms(tmp_path, sites=2, patients=50, runs=2)


@pytest.fixture(scope="module")
def waiting(tmp_path_factory):
    """A real server that waits for its sites. A test that changes a site has that site to itself."""
    network = Network.ms(tmp_path_factory.mktemp("waiting"), sites=4)
    with running("fedward-server", network.server.path, "ms"):
        until(lambda: read_status(network.server.path))
        yield network


def test_a_kit_for_another_site_or_other_keys_is_refused(network, tmp_path):
    assert "is the kit of site-02" in join(network, "site-01", kit=kit_of(network, "site-02"), ok=False)
    SiteFolder.create(tmp_path / "twin", "site-01")
    kit, data = kit_of(network, "site-01"), network.shards["site-01"][0]
    assert "made for other keys" in join(network, "twin", kit=kit, data=data, ok=False)


@pytest.mark.parametrize("field", ["charter", "address", "authority", "signature"])
def test_an_altered_kit_is_refused(network, field):
    before = network.sites["site-01"].approval("ms")
    altered = {
        "charter": before.kit.charter.replace('"epsilon": 3.0', '"epsilon": 7.0'),
        "address": "127.0.0.1:9",
        "authority": certificates.make_authority(certificates.make_key()),
        "signature": "",
    }
    kit = rewritten(kit_of(network, "site-01"), lambda fields, _: fields.update({field: altered[field]}))
    assert "changed after the coordinator made it" in join(network, "site-01", kit=kit, ok=False)
    assert network.sites["site-01"].approval("ms") == before


def test_an_altered_asset_is_refused_and_replaces_nothing(network, monkeypatch):
    from fedward.files import file_digest

    def enrol_with(content):
        (assets := network.server.assets("ms")).mkdir(exist_ok=True)
        for name in "ab":
            (assets / name).write_text(content)
        monkeypatch.setattr(network.server, "_fetch_assets", lambda _: {n: file_digest(assets / n) for n in "ab"})
        network.server.enrol(network.study, [])

    enrol_with("approved")
    join(network, "site-01")
    enrol_with("next")
    kit = rewritten(kit_of(network, "site-01"), lambda _, files: files.update({"assets/b": b"altered"}))
    assert "does not match" in join(network, "site-01", kit=kit, ok=False)
    assert (network.sites["site-01"].assets("ms") / "a").read_text() == "approved"


def test_a_whole_other_kit_is_caught_by_its_fingerprint(network):
    agreed, path = network.charter.fingerprint, kit_of(network, "site-01")
    other = Kit.read(path)
    other = other.model_copy(update={"charter": other.charter.replace('"epsilon": 3.0', '"epsilon": 7.0')})
    signed(other, network.server.keys.authority_key).write(path, network.root)
    assert "Nothing was approved" in join(network, "site-01", "--fingerprint", agreed, ok=False)


def test_join_asks_first_and_writes_a_sheet_to_sign(network):
    folder, given = (
        network.sites["site-01"],
        ("join", kit_of(network, "site-01"), "--data", network.shards["site-01"][0]),
    )
    before = folder.approval("ms")
    site(network, "site-01", *given, typed="n\n", ok=False)
    assert folder.approval("ms") == before
    sheet = network.root / site(network, "site-01", *given, typed="y\n\n").split()[-1]
    for part in (network.charter.fingerprint, "site-02", "Epsilon 3.00", "outside epsilon: refused", "Signature"):
        assert part in sheet.read_text()
    assert not folder.approval("ms").allow_exact


def test_a_changed_study_is_shown_as_a_difference_and_needs_a_new_approval(network):
    network.train()
    server(network, "enroll", "ms", "--set", "privacy.epsilon=1")
    with pytest.raises(FedwardError, match="Use --new-run"):
        network.train()
    with pytest.raises(FedwardError, match="join with a new kit"):
        network.train(new_run=True)
    for name in network.sites:
        changes = join(network, name).split("last approved it:")[1].split("Approved")[0].split()
        assert changes == ["-privacy.epsilon:", "3.0", "+privacy.epsilon:", "1.0"]
    assert summary(network.train(new_run=True))["privacy"]["epsilon"] == pytest.approx(1, abs=0.02)


def test_sites_come_and_go_and_the_study_stays_as_it_was_enrolled(network):
    server(network, "enroll", "ms", newcomer(network, "late"), "--remove", "site-02")
    assert network.charter.study == network.study
    assert not kit_of(network, "site-02").exists()
    shown = join(network, "site-01")
    assert "+roster.late.signing_key" in shown and "-roster.site-02.signing_key" in shown
    join(network, "late")
    assert summary(network.train())["site_names"] == ["site-01", "late"]
    assert spent(network, "site-02") == 0


def test_a_replacement_takes_the_free_role_and_the_others_keep_theirs(tmp_path):
    network = Network.tables(tmp_path)
    before = {name: member.holds for name, member in network.charter.roster.items()}
    server(network, "enroll", "tables", newcomer(network, "late"), "--remove", "site-01")
    before["late"] = before.pop("site-01")
    assert {name: member.holds for name, member in network.charter.roster.items()} == before


def test_a_fresh_export_enters_at_the_next_run_and_does_not_reset_the_ledger(network):
    network.train()
    first, folder = spent(network, "site-01"), network.sites["site-01"]
    fresh = pd.read_csv(network.shards["site-01"][0], dtype=str)
    fresh.assign(patient_id="new-" + fresh["patient_id"]).to_csv(network.root / "fresh.csv", index=False)
    assert "+data:" in join(network, "site-01", "--confirm", "new-ids", data=network.root / "fresh.csv")
    network_run = network.coordinator(new_run=True)
    network_run.admit()
    (samples,) = folder.path.glob("work/**/*.samples")
    assert Samples.load(samples).keys["patient_id"].str.startswith("new-").all()
    network_run.conduct()
    assert spent(network, "site-01") > first > 2.5


def test_a_run_from_the_last_model_starts_at_its_weights_and_reports_both_costs(network):
    first = network.train()
    coordinator = network.coordinator(new_run=True, start_from="last")
    block = network.charter.last_block
    np.testing.assert_array_equal(coordinator.state.arrays[block], Checkpoint.load(first).arrays[block])
    coordinator.conduct()
    privacy = summary(coordinator.folder)["privacy"]
    assert privacy["epsilon"] > privacy["epsilon_of_this_run"] + 1
    assert spent(network, "site-01") == pytest.approx(privacy["epsilon"], rel=0.01)
    with pytest.raises(FedwardError, match="approved no further run"):
        network.train(new_run=True)
    with pytest.raises(FedwardError, match="no finished run named"):
        network.train(new_run=True, start_from="another")


def test_the_same_new_run_command_carries_on_unless_the_run_is_abandoned(network):
    interrupted = network.coordinator(new_run=True)
    interrupted.admit()
    interrupted.state.save(interrupted.folder)
    assert network.coordinator(new_run=True).state.id == interrupted.state.id
    assert network.coordinator(new_run=True, abandon=True).state.id != interrupted.state.id


def test_a_damaged_checkpoint_does_not_block_a_new_run(network):
    (network.train() / FILE).write_bytes(b"torn")
    with pytest.raises(FedwardError, match="--new-run"):
        network.train()
    assert summary(network.train(new_run=True))["rounds_completed"] == 2


def test_a_withdrawal_outlasts_a_fresh_export(network):
    folder, (data, _) = network.sites["site-01"], network.shards["site-01"]

    def patients():
        return set(SiteData(folder, folder.approval("ms")).windows(network.study).keys["patient_id"])

    before = patients()
    gone = min(before)
    assert "No study here uses mistyped." in site(network, "site-01", "exclude", gone, "mistyped")
    (fresh := network.root / "fresh.csv").write_bytes(data.read_bytes())
    join(network, "site-01", data=fresh)
    assert patients() == before - {gone}
    assert gone not in (folder.path / "withdrawn.json").read_text() + site(network, "site-01", "ledger", "--log")
    assert "There is no file" in site(network, "site-01", "exclude", "missing.csv", ok=False)
    with exclusive(folder.path):
        assert "Stop it" in site(network, "site-01", "exclude", gone, ok=False)


@pytest.mark.parametrize("task", ["accept", "evidence", "residuals"])
def test_a_withdrawal_during_a_run_purges_features_labels_and_evidence(tmp_path, task):
    network = Network.tables(tmp_path)
    train_until(network, task)
    gone = [f"patient-{number:05}" for number in range(20)]
    pd.DataFrame({"patient_id": gone}).to_csv(tmp_path / "ids.csv", index=False)

    def stored(folder):
        work = folder.path / "work"
        found = {id_ for path in work.glob("**/*.samples") for id_ in Samples.load(path).keys["patient_id"]}
        found |= {id_ for path in work.glob("**/*.parquet") for id_ in pd.read_parquet(path)["patient_id"]}
        return found | {id_ for path in work.glob("**/*.list") for id_ in read_list(path).ids if id_}

    for name, folder in network.sites.items():
        _patient_cache(folder.cache, gone[0]).mkdir(parents=True)
        before = stored(folder)
        assert before & set(gone)
        site(network, name, "exclude", tmp_path / "ids.csv")
        assert stored(folder) == before - set(gone)
        assert not any(folder.cache.iterdir())
    train_until(network, "finish")
    assert not any(stored(folder) & set(gone) for folder in network.sites.values())


def test_a_screening_scores_the_queue_and_a_withdrawal_takes_a_risk_back(tmp_path):
    from fedward_server.tasks import vertical

    network = Network.tables(tmp_path)
    (coordinator := network.coordinator()).conduct()
    labels = pd.read_csv(tmp_path / "data" / "labels.csv")
    first, second, *others = labels["patient_id"].unique()[:12]
    labels[labels["patient_id"].isin([first, second, *others])].drop(columns="label").to_csv(
        queue := tmp_path / "queue.csv", index=False
    )
    assert "label site" in site(network, "site-01", "queue", queue, ok=False)
    site(network, "site-03", "exclude", first)
    assert "Queued 11 " in site(network, "site-03", "queue", queue)
    vertical.screen(coordinator.federation, coordinator.state.sites, coordinator.state.members, "screening-1", None)

    def listed():
        files = network.sites["site-03"].path.glob("runs/*/*/screenings/*.csv")
        return {id_ for path in files for id_ in pd.read_csv(path)["patient_id"]}

    assert listed() == {second, *others}
    site(network, "site-03", "exclude", second)
    assert listed() == set(others)


def test_preflight_passes_and_does_not_count_as_a_connection(waiting):
    found = site(waiting, "site-01", "check")
    for name in ("data", "budget", "certificate", "name lookup", "port", "TLS, version", "clock"):
        assert f"ok      {name}" in found
    assert "Connected: nobody\nAbsent:    site-01, site-02" in server(waiting, "status")


def test_preflight_says_what_to_do_about_data_budget_certificate_and_port(network):
    join(network, "site-01", "--cap", "2")
    network.shards["site-01"][0].write_text("patient_id\n1\n")
    with_certificate(network, "site-01", days=0)
    found = site(network, "site-01", "check", ok=False)
    for advice in ("visit_date", "over its cap of 2", "fedward-server renew", "allow outbound TCP"):
        assert advice in found
    assert found.count("FAILED") == 4
    assert "No server is running" in server(network, "status")


def test_preflight_says_what_to_do_about_an_unknown_name(network, monkeypatch):
    def unknown(*_):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert "Ask IT for DNS" in site(network, "site-01", "check", ok=False)


def test_preflight_finds_a_wrong_clock(waiting, monkeypatch):
    monkeypatch.setattr(preflight, "time", SimpleNamespace(time=lambda: time.time() + 3600))
    assert "NTP" in site(waiting, "site-01", "check", ok=False)


def test_preflight_finds_a_server_that_is_not_the_kits(waiting, network):
    folder = network.sites["site-01"]
    kit = (approval := folder.approval("ms")).kit.model_copy(update={"address": waiting.server.keys.address})
    folder.approve(approval.model_copy(update={"kit": kit}))
    assert "not the one in the kit" in site(network, "site-01", "check", ok=False)


def test_a_version_mismatch_is_refused_with_both_versions_named(waiting, monkeypatch):
    theirs = link.PROTOCOL
    monkeypatch.setattr(link, "PROTOCOL", "99")
    found = site(waiting, "site-01", "check", ok=False)
    assert f"This site speaks fedward protocol 99, and the server protocol {theirs}." in found


def test_a_revoked_site_is_turned_away_at_once_and_only_reinstated_on_purpose(waiting, network):
    server(waiting, "revoke", "ms", "site-02")
    assert "revoked" in site(waiting, "site-02", "check", ok=False)
    assert "--reinstate" in server(waiting, "renew", "ms", "site-02", ok=False)
    server(waiting, "renew", "ms", "site-02", "--reinstate")
    site(waiting, "site-02", "renew", kit_of(waiting, "site-02"))
    site(waiting, "site-02", "check")

    server(network, "revoke", "ms", "site-02")
    assert "site-02 is revoked" in server(network, "enroll", "ms", *(each.request for each in network.sites.values()))


def test_a_renewal_ends_the_old_certificate_and_keeps_the_approval(waiting, tmp_path):
    folder, kit = waiting.sites["site-03"], kit_of(waiting, "site-03")
    before = folder.approval("ms")
    (old := tmp_path / "old.kit").write_bytes(kit.read_bytes())
    server(waiting, "renew", "ms", "site-03")
    site(waiting, "site-03", "check", ok=False)
    site(waiting, "site-03", "renew", kit)
    assert (folder.approval("ms").id, folder.approval("ms").kit.charter) == (before.id, before.kit.charter)
    site(waiting, "site-03", "check")
    join(waiting, "site-03", kit=old)
    site(waiting, "site-03", "check")


def test_a_renewal_cannot_change_the_study(network):
    server(network, "enroll", "ms", "--set", "privacy.epsilon=7")
    assert "use `join`" in site(network, "site-01", "renew", kit_of(network, "site-01"), ok=False)


def test_preflight_explains_a_proxy_and_keeps_its_password(waiting, monkeypatch):
    with proxy(allowed="127.0.0.1:1") as (url, _):
        monkeypatch.setenv("https_proxy", url.replace("//", "//user:hunter2@"))
        refused = site(waiting, "site-01", "check", ok=False)
    monkeypatch.setenv("https_proxy", url.replace("http://", "user:hunter2@"))
    malformed = site(waiting, "site-01", "check", ok=False)
    assert "The proxy answered 403" in refused and "http://HOST:PORT" in malformed
    assert "hunter2" not in refused + malformed


def test_a_rehearsal_through_a_proxy_reads_no_data_and_spends_nothing(tmp_path):
    network = Network.ms(tmp_path, sites=1, patients=30)
    folder, (data, _) = network.sites["site-01"], network.shards["site-01"]
    data.rename(away := tmp_path / "away.csv")
    with (
        proxy(network.server.keys.address) as (url, asked),
        running("fedward-client", folder.path, https_proxy=url) as client,
    ):
        assert "passed" in server(network, "run", "ms", "--rehearse")
        assert asked and spent(network, "site-01") == 0
        assert folder.runs_left(folder.approval("ms")) == 1
        away.rename(data)
        assert "Model:" in server(network, "run", "ms")
        assert client.wait(120) == 0
    assert spent(network, "site-01") > 2.5


def test_a_rehearsal_that_misses_a_site_fails_and_names_it(tmp_path):
    network = Network.ms(
        tmp_path, sites=2, patients=50, overrides=["federation={quorum: 0.5, deadline: 5, patience: 3}"]
    )
    with running("fedward-client", network.root / "site-01"):
        assert "ended without site-02" in server(network, "run", "ms", "--rehearse", ok=False)


def test_status_shows_who_is_connected_and_the_round(waiting):
    with running("fedward-client", waiting.root / "site-04"):
        until(lambda: json.loads(server(waiting, "status", "--json"))["connected"] == ["site-04"])
        assert "0 of 2 rounds done\nConnected: site-04" in server(waiting, "status")
