"""The coordinator's folder: its authority, and who is enrolled in each study."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import yaml

from fedward.crypto import certificates
from fedward.enrolment.charter import Charter
from fedward.enrolment.kit import Kit, SiteRequest, split_address
from fedward.enrolment.kit_signature import signed
from fedward.errors import FedwardError
from fedward.files import dump_record, file_digest, read_record, write_atomic
from fedward.study.load import load_study
from fedward.study.schema import MAX_SITES, Study
from fedward.study.settings import Settings
from fedward_server.message_sizes import check_message_sizes
from fedward_server.roles import heirs_of, renamed, with_roles
from fedward_server.withdrawals import Reason, Withdrawals

_AFTER_A_RESTORE: dict[Reason, str] = {
    "revoked": "It stays revoked.",
    "renewed": "`renew {study} {site} --reinstate` writes it a new kit.",
    "removed": "`enroll {study} --remove {site}` takes it out of the roster again.",
    "given new keys": "Enrol its latest request again.",
}

log = logging.getLogger("fedward")


class Enrolment(Settings):
    """A site with no certificate is revoked: it is still in the roster, but cannot connect."""

    text: str
    requests: dict[str, SiteRequest]
    certificates: dict[str, str]

    @cached_property
    def charter(self) -> Charter:
        return Charter.parse(self.text, "The enrolled study")


@dataclass(frozen=True, repr=False)
class Keys:
    """Keys for TLS only. The server has none that opens a sum or a sealed message."""

    address: str
    authority_key: str
    authority: str
    key: str
    certificate: str


class ServerFolder:
    def __init__(self, path: Path) -> None:
        if not (path / "server.json").exists():
            raise FedwardError(f"{path} is not a server's folder. Make one with `fedward-server init`.")
        self.path = path
        self.keys = Keys(**read_record("server", path / "server.json"))
        self.withdrawals = Withdrawals(path, self.keys.authority)

    @classmethod
    def create(cls, path: Path, address: str) -> "ServerFolder":
        host, _ = split_address(address)
        if (path / "server.json").exists():
            raise FedwardError(f"{path} already holds a server. Its keys are left as they are.")
        authority_key, key = certificates.make_key(), certificates.make_key()
        certificate = certificates.server_certificate(authority_key, certificates.public_key(key), host)
        keys = Keys(address, authority_key, certificates.make_authority(authority_key), key, certificate)
        write_atomic(path / "server.json", dump_record("server", vars(keys)), secret=True)
        return cls(path)

    def assets(self, study: str) -> Path:
        return self.path / "studies" / study / "assets"

    def kit(self, study: str, site: str) -> Path:
        return self.path / "kits" / study / f"{site}.kit"

    def runs(self, study: str) -> Path:
        return self.path / "runs" / study

    def studies(self) -> list[str]:
        return sorted(path.parent.name for path in self.path.glob("studies/*/enrolment.json"))

    def enrolment(self, name: str) -> Enrolment:
        """With no withdrawn certificate, even if the file is from before its withdrawal."""
        stored, withdrawn = self._stored(name), self.withdrawals.digests()
        valid = {site: pem for site, pem in stored.certificates.items() if certificates.digest(pem) not in withdrawn}
        return stored.model_copy(update={"certificates": valid})

    def charter_of(self, study: str, fingerprint: str) -> Charter | None:
        """The study's present charter or an earlier one, such as the one that a finished run was made under."""
        if self._file(study).exists() and (present := self.enrolment(study).charter).fingerprint == fingerprint:
            return present
        if not (path := self._charter_file(study, fingerprint)).exists():
            return None
        charter = Charter.parse(path.read_bytes().decode(errors="replace"), path)
        if charter.fingerprint != fingerprint:
            raise FedwardError(f"{path} is damaged: it does not have the fingerprint in its name.")
        return charter

    def find(self, study: str) -> Enrolment:
        """By the name of an enrolled study, or by its file, which must not have changed."""
        if study in self.studies():
            return self._corrected(study)
        given = load_study(study)
        enrolment = self._corrected(given.name)
        if enrolment.charter.study != given:
            raise FedwardError(
                f"{study} is not the study that the sites were given: the file or fedward's defaults have changed. "
                f"Run the enrolled one by its name, {given.name}, or enrol again, which ends an unfinished run."
            )
        return enrolment

    def warn_of_a_new_host(self, enrolment: Enrolment) -> None:
        """Once on each host, or every time if nothing can be kept there."""
        if not self.withdrawals.begun():
            log.warning(
                "This host has no record of withdrawn certificates in %s. If the server's folder came from a backup, "
                "a revocation made after that backup is lost: repeat it with `fedward-server revoke`.\nAdmitted: %s",
                self.withdrawals.outside,
                ", ".join(enrolment.certificates) or "nobody",
            )
            self.withdrawals.begin()

    def study(self, study: str, overrides: Sequence[str] = ()) -> Study:
        """The name of an enrolled study means that study as it stands, not the preset that it began as."""
        if study not in self.studies():
            return load_study(study, overrides)
        fields = self.enrolment(study).charter.study.model_dump(mode="json")
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch, f"{study}.yaml")).write_text(yaml.safe_dump(fields, sort_keys=False))
            return load_study(path, overrides)

    def enrol(self, study: Study, requests: Sequence[SiteRequest], *, remove: Sequence[str] = ()) -> Enrolment:
        """Add these sites to the study's roster, or replace their keys, and write every site's kit."""
        names = [request.member.name.lower() for request in requests]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise FedwardError(f"Two requests are from sites named {repeated[0]}.")
        check_message_sizes(study)
        before = self._corrected(study.name) if self._file(study.name).exists() else None
        known = before.requests if before else {}
        if unknown := set(remove) - set(known):
            raise FedwardError(f"{min(unknown)} is not enrolled in {study.name}.")
        added = {request.member.name: request for request in requests}
        roster = {name: request for name, request in (known | added).items() if name not in remove}
        if not 1 <= len(roster) <= MAX_SITES:
            raise FedwardError(f"A study has 1 to {MAX_SITES} sites. Give the sites' request files.")
        _check_test_sites(study, list(roster))
        held = {name: member.holds for name, member in before.charter.roster.items()} if before else {}
        if before:
            heirs = heirs_of(study, before.charter.study, remove, [name for name in added if name not in known])
            study, held = renamed(study, heirs), held | {new: held[old] for old, new in heirs.items()}
        members = with_roles(study, [request.member for request in roster.values()], held)
        issued, latest = {}, self.withdrawals.latest().values()
        revoked = {each.tls_key for each in latest if (each.study, each.reason) == (study.name, "revoked")}
        for name, request in roster.items():
            if not before or known.get(name) != request:
                if request.tls_key not in revoked:  # only `renew --reinstate` lets these keys back in
                    issued[name] = self._issue(request)
            elif name in before.certificates:  # or else it stays revoked
                issued[name] = before.certificates[name]
        charter = Charter.of(study, members, self._fetch_assets(study))
        enrolment = Enrolment(text=charter.text, requests=roster, certificates=issued)
        self._warn_of_new_keys([request for name, request in added.items() if known.get(name) != request])
        if before:  # an earlier release kept none
            self._keep(before.charter)
        self._keep(charter)
        self._save(enrolment, list(issued))
        return enrolment

    def renew(self, enrolment: Enrolment, site: str, *, reinstate: bool = False) -> None:
        """A new certificate in a new kit. The old one stops working, and the fingerprint stays."""
        request = _enrolled(enrolment, site)
        if site not in enrolment.certificates and not reinstate:
            raise FedwardError(f"{site} is revoked. If its keys are safe after all, add --reinstate.")
        issued = enrolment.certificates | {site: self._issue(request)}
        self._save(enrolment.model_copy(update={"certificates": issued}), [site])

    def revoke(self, enrolment: Enrolment, site: str) -> None:
        _enrolled(enrolment, site)
        issued = {name: certificate for name, certificate in enrolment.certificates.items() if name != site}
        self._save(enrolment.model_copy(update={"certificates": issued}), [])

    def gatekeeper(self, study: str) -> Callable[[bytes], str | None]:
        """The site that a certificate belongs to. It follows the folder, so a revocation reaches a running server."""

        @lru_cache(maxsize=1)
        def sites(_inode: int, _changed: int) -> dict[str, str]:
            return {certificates.digest(pem): name for name, pem in self.enrolment(study).certificates.items()}

        def identify(certificate: bytes) -> str | None:
            file = self._file(study).stat()
            return sites(file.st_ino, file.st_mtime_ns).get(certificates.digest(certificate))

        return identify

    def _file(self, study: str) -> Path:
        return self.path / "studies" / study / "enrolment.json"

    def _stored(self, study: str) -> Enrolment:
        if not (path := self._file(study)).exists():
            raise FedwardError(f"No site is enrolled in {study}. Use `fedward-server enroll`.")
        return Enrolment.parse(read_record("enrolment", path), path)

    def _corrected(self, study: str) -> Enrolment:
        """The enrolment, with a warning for each site that a restored folder would have let back in."""
        self.withdrawals.reconcile()
        enrolment = self.enrolment(study)
        for site in sorted(self._stored(study).certificates.keys() - enrolment.certificates.keys()):
            last = self.withdrawals.latest()[study, site]
            log.warning(
                "%s was %s on %s, and the server's folder is from before that. Its old certificate is refused. %s",
                site,
                last.reason,
                f"{last.at:%Y-%m-%d}",
                _AFTER_A_RESTORE[last.reason].format(study=study, site=site),
            )
        return enrolment

    def _warn_of_new_keys(self, requests: Sequence[SiteRequest]) -> None:
        earlier = [(each.site, each.tls_key) for each in self.withdrawals.latest().values()]
        for study in self.studies():
            earlier += [(site, request.tls_key) for site, request in self._stored(study).requests.items()]
        for request in requests:
            if any(site.lower() == request.member.name.lower() and key != request.tls_key for site, key in earlier):
                log.warning(
                    "%s has new keys, so it has a new folder. Check that it made that folder with `fedward-client "
                    "init --replaces OLD_FOLDER`, or it forgets what its patients have spent.",
                    request.member.name,
                )

    def _withdraw(self, before: Enrolment, after: Enrolment) -> None:
        study = after.charter.study.name
        for site, certificate in before.certificates.items():
            reason: Reason
            if after.certificates.get(site) == certificate:
                continue
            if site not in after.requests:
                reason = "removed"
            elif after.requests[site] != before.requests[site]:
                reason = "given new keys"
            else:
                reason = "renewed" if site in after.certificates else "revoked"
            tls_key = before.requests[site].tls_key
            self.withdrawals.add(certificate, study=study, site=site, tls_key=tls_key, reason=reason)

    def _charter_file(self, study: str, fingerprint: str) -> Path:
        return self.path / "studies" / study / "charters" / f"{fingerprint}.json"

    def _keep(self, charter: Charter) -> None:
        write_atomic(self._charter_file(charter.study.name, charter.fingerprint), charter.text)

    def _issue(self, request: SiteRequest) -> str:
        try:
            return certificates.site_certificate(self.keys.authority_key, request.tls_key, request.member.name)
        except ValueError:
            raise FedwardError(f"The request of {request.member.name} holds no usable TLS key.") from None

    def _fetch_assets(self, study: Study) -> dict[str, str]:
        if not study.modalities:
            return {}
        from fedward.inputs.assets import fetch_assets

        self.assets(study.name).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.path) as scratch:
            fetch_assets(study, Path(scratch))
            # Moving gives each file a new inode, so the models that link to the old ones keep them.
            return {
                path.name: file_digest(path.replace(self.assets(study.name) / path.name))
                for path in list(Path(scratch).iterdir())
            }

    def _save(self, enrolment: Enrolment, kits: Sequence[str]) -> None:
        name = enrolment.charter.study.name
        if self._file(name).exists():  # first, so that a crash leaves no withdrawal off the record
            self._withdraw(self.enrolment(name), enrolment)
        write_atomic(self._file(name), dump_record("enrolment", enrolment.model_dump(mode="json")))
        for stale in self.kit(name, "").parent.glob("*.kit"):
            if stale.stem not in enrolment.certificates:
                stale.unlink()
        for site in kits:
            server = {"address": self.keys.address, "authority": self.keys.authority}
            kit = Kit(site=site, certificate=enrolment.certificates[site], charter=enrolment.text, **server)
            signed(kit, self.keys.authority_key).write(self.kit(name, site), self.assets(name))


def _check_test_sites(study: Study, roster: Sequence[str]) -> None:
    if unknown := set(study.split.test_sites) - set(roster):
        raise FedwardError(f"split.test_sites: {min(unknown)} is not enrolling. The sites are {', '.join(roster)}.")
    if set(roster) <= set(study.split.test_sites):
        raise FedwardError("split.test_sites names every site, which leaves none to train. `validate` only tests.")


def _enrolled(enrolment: Enrolment, site: str) -> SiteRequest:
    if site not in enrolment.requests:
        raise FedwardError(f"{site} is not enrolled. The sites are {', '.join(enrolment.requests)}.")
    return enrolment.requests[site]
