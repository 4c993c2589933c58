"""Diffie-Hellman private set intersection, on libsodium's Curve25519.

The label site offers H(id)^a for its ids. Another site returns those raised to b, in order, and H(id)^b for its own.
The label site raises the latter to a: equal points are shared patients. Both lists are padded to a public bound and
shuffled, so neither their length nor their order says anything.
"""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from nacl import bindings
from nacl.exceptions import CryptoError

from fedward.errors import Refusal

_POINT = 32


@dataclass(frozen=True, repr=False)
class BlindList:
    """One party's secret, and its ids in the order in which they are sent. None is padding."""

    secret: str
    ids: list[str | None]

    @classmethod
    def of(cls, patient_ids: Sequence[str], bound: int) -> Self:
        if len(patient_ids) > bound:
            raise Refusal("This site has more patients than the study's alignment.max_patients.")
        ids = [*patient_ids, *[None] * (bound - len(patient_ids))]
        secrets.SystemRandom().shuffle(ids)
        return cls(secrets.token_hex(32), ids)

    def offer(self) -> bytes:
        # Padding is hashed and blinded like an id, so it looks the same and takes as long. It is the same in every
        # offer, as the ids are: otherwise whoever got an offer twice could count the points that stayed.
        texts = (f"padding {self.secret} {n}" if id_ is None else f"id {id_}" for n, id_ in enumerate(self.ids))
        return b"".join(self._blind([_hash_to_curve(text) for text in texts]))

    def answer(self, offer: bytes) -> bytes:
        return b"".join(self._blind(_points(offer, len(self.ids)))) + self.offer()

    def shared(self, answer: bytes) -> dict[str, int]:
        """Each id that both hold, and its position in the other party's list."""
        points = _points(answer, 2 * len(self.ids))
        mine, theirs = points[: len(self.ids)], points[len(self.ids) :]
        position = {point: index for index, point in enumerate(self._blind(theirs))}
        return {id_: position[p] for id_, p in zip(self.ids, mine, strict=True) if id_ is not None and p in position}

    def _blind(self, points: Sequence[bytes]) -> list[bytes]:
        secret = bytes.fromhex(self.secret)
        try:
            return [bindings.crypto_scalarmult(secret, point) for point in points]
        except CryptoError:
            raise Refusal("An alignment message is malformed.") from None


def _hash_to_curve(text: str) -> bytes:
    point = bindings.crypto_core_ed25519_from_uniform(hashlib.sha256(f"fedward alignment 1 {text}".encode()).digest())
    return bindings.crypto_sign_ed25519_pk_to_curve25519(point)


def _points(content: bytes, count: int) -> list[bytes]:
    if len(content) != count * _POINT:
        raise Refusal("An alignment message is malformed.")
    return [content[start : start + _POINT] for start in range(0, len(content), _POINT)]
