"""`fedward-client check`: will a run work from here, and if not, what should be done?"""

import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import UTC, datetime
from functools import partial

from fedward.crypto import certificates
from fedward.enrolment.kit import split_address
from fedward.errors import FedwardError
from fedward.files import check_assets
from fedward.study.task import prefix_of
from fedward_client.policy import draw_for, ledger_run, to_confirm
from fedward_client.review import review
from fedward_client.storage.folder import Approval, SiteFolder
from fedward_client.storage.history import stop_if_behind
from fedward_proto import link

MAX_CLOCK_SKEW = 300
_RENEW = "Ask the coordinator for `fedward-server renew`, then use `fedward-client renew`."


def connect(folder: SiteFolder, approval: Approval) -> link.Connection:
    kit = approval.kit
    return link.Connection(kit.address, link.Credentials(kit.authority, kit.certificate, folder.tls_key))


def explain(error: link.LinkDown) -> str:
    if error.status == "PERMISSION_DENIED":
        return "The server is running another study, or has revoked this site's certificate. Ask the coordinator."
    if error.status == "FAILED_PRECONDITION":
        theirs = re.search(r"protocol ([\w.]{0,20}\w)", str(error), re.ASCII)
        return (
            f"This site speaks fedward protocol {link.PROTOCOL}, and the server {theirs[0] if theirs else 'another'}. "
            "Install the same release as the coordinator."
        )
    if error.status == "ALREADY_EXISTS":
        return "Another process already speaks for this site."
    if refused := re.search(r"proxy returned response code (\d+)", str(error)):
        return (
            f"The proxy answered {refused[1]}. Ask IT to allow CONNECT to the server's port, and whether https_proxy "
            "needs a user and password. The server may also be down."
        )
    if any(word in str(error).lower() for word in ("ssl", "tls", "certificate")):
        return (
            "TLS failed. The server is not the one in the kit, or the network inspects TLS: "
            "ask IT to let this connection through unopened."
        )
    return "The server does not answer."


def checks(folder: SiteFolder, approval: Approval, device: str) -> Iterator[tuple[str, bool, str]]:
    """Each check's name, whether it passed, and what was found or what to do."""
    site = _Preflight(folder, approval)
    chains: list[dict[str, Callable[[], str]]] = [
        {"data": site.data},
        {"budget": site.budget},
        {"device": partial(_device, device)},
        {"certificate": site.certificate},
        {"name lookup": site.lookup, "port": site.port, "TLS, version": site.handshake, "clock": site.clock},
    ]
    for chain in chains:
        for name, check in chain.items():
            try:
                yield name, True, check()
            except (FedwardError, OSError) as error:
                yield name, False, str(error)
                break


def _device(name: str) -> str:
    from fedward.training.device import choose_device

    return f"{choose_device(name)} works"


def _first_set(*variables: str) -> str:
    return next(filter(None, map(os.environ.get, variables)), "")


class _Preflight:
    def __init__(self, folder: SiteFolder, approval: Approval) -> None:
        self.folder, self.approval = folder, approval
        self.host, self.port_number = split_address(approval.kit.address)
        self.what = "the server"
        self.skew, self.draw = 0.0, ""
        # The variables that gRPC reads, in its order.
        proxy = _first_set("grpc_proxy", "https_proxy", "http_proxy")
        direct = _first_set("no_grpc_proxy", "no_proxy").replace(" ", "").split(",")
        self.proxy = "" if any(entry and self.host.endswith(entry) for entry in direct) else proxy

    def data(self) -> str:
        approval, study = self.approval, self.approval.charter.study
        check_assets(self.folder.assets(study.name), approval.charter.assets)
        checked = approval.read(quick=False)
        self.draw, found = draw_for(self.folder, approval, checked), review(self.folder, approval, checked)
        if questions := found.unanswered(approval.confirmed):
            raise FedwardError(f"{checked}\nA run would be refused. {to_confirm(questions)}")
        return "\n".join([str(checked), *found.notes])

    def budget(self) -> str:
        approval, ledger = self.approval, self.folder.ledger
        stop_if_behind(self.folder)
        if run := self.folder.under_way(approval.charter.study.name):
            return f"run {run.id} is under way, and its budget is reserved"
        cap = ledger.cap(approval.dataset)
        overlaps = [name for name, shared in ledger.overlaps(approval.dataset).items() if shared]
        task = approval.tasks[0]
        *_, after = ledger.forecast(ledger_run(approval, prefix_of(task), None, draw=self.draw), cap, overlaps)
        if after > cap:
            raise FedwardError(
                f"A run would take data set {approval.dataset} to epsilon {after:.2f}, over its cap of {cap:g}. "
                "Ask for a study with a smaller epsilon, or have a higher cap approved and join with --cap."
            )
        if (left := self.folder.runs_left(approval, task)) < 1:
            raise FedwardError("Every approved run is used. To approve another, join again.")
        return f"{left} run(s) approved; the next takes epsilon to {after:.2f} of {cap:g}"

    def certificate(self) -> str:
        certificate, now = certificates.parse(self.approval.kit.certificate), datetime.now(UTC)
        if now < certificate.not_valid_before_utc:
            raise FedwardError("It is not valid yet, so this machine's clock is probably slow. Set the clock.")
        if now > certificate.not_valid_after_utc:
            raise FedwardError(f"It expired on {certificate.not_valid_after_utc:%Y-%m-%d}. {_RENEW}")
        soon = (certificate.not_valid_after_utc - now).days < 30
        return f"valid until {certificate.not_valid_after_utc:%Y-%m-%d}" + (f". {_RENEW}" if soon else "")

    def lookup(self) -> str:
        if self.proxy:
            if not (found := re.fullmatch(r"http://(?:.*@)?([^@/]+)/?", self.proxy)):  # never print its password
                raise FedwardError("Write the proxy as https_proxy=http://HOST:PORT.")
            self.what, (self.host, self.port_number) = "the proxy", split_address(found[1])
        try:
            return f"{self.what}, {self.host}, is {socket.getaddrinfo(self.host, self.port_number)[0][4][0]}"
        except OSError:
            raise FedwardError(
                f"{self.host} ({self.what}) is not known here. Ask IT for DNS, or set https_proxy (in lower case) "
                "if this network has a proxy."
            ) from None

    def port(self) -> str:
        try:
            socket.create_connection((self.host, self.port_number), timeout=10).close()
        except OSError as error:
            raise FedwardError(
                f"Cannot reach {self.what} at {self.host}:{self.port_number} ({error}). Ask the coordinator whether "
                "`fedward-server run` has started, and IT to allow outbound TCP to that port. A proxy is named in "
                "https_proxy, in lower case."
            ) from None
        return f"{self.host}:{self.port_number} is open"

    def handshake(self) -> str:
        with closing(connect(self.folder, self.approval)) as connection:
            try:
                self.skew = connection.heartbeat(0) - time.time()
            except link.LinkDown as error:
                raise FedwardError(f"{explain(error)} ({error})") from None
        return f"the server accepts this site's certificate, and both speak protocol {link.PROTOCOL}"

    def clock(self) -> str:
        if abs(self.skew) > MAX_CLOCK_SKEW:
            raise FedwardError(f"It is {abs(self.skew):.0f} s off the server's. Turn on time synchronisation (NTP).")
        return f"within {abs(self.skew):.0f} s of the server's"
