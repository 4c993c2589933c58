"""Diffie-Hellman private set intersection, on libsodium's Curve25519.

The label site offers H(id)^a for its ids. Another site returns those raised to b, in order, and H(id)^b for its own.
The label site raises the latter to a: equal points are shared patients. Both lists are padded to a public bound and
shuffled, so neither their length nor their order says anything.

With match keys, a list has one such part for each key, all in one order, and the label site tries the keys in turn.
"""

import hashlib
import secrets
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self

from nacl import bindings
from nacl.exceptions import CryptoError

from fedward.cores import in_parallel
from fedward.errors import Refusal
from fedward.progress import track

_POINT = 32
# The points that a thread takes at a time. More threads would wait for the interpreter.
_AT_ONCE, _MOST_THREADS = 128, 8


class Link(NamedTuple):
    """A patient's places in two lists, and the key that linked them."""

    mine: int
    theirs: int
    key: int


def in_turn(mine: Sequence[Sequence[Hashable]], theirs: Sequence[Sequence[Hashable]]) -> list[Link]:
    """Each side has a list of values for each key, with None for no value. Nobody is linked twice."""
    links: dict[int, Link] = {}
    taken: set[int] = set()
    for key, (own, other) in enumerate(zip(mine, theirs, strict=True)):
        places = {value: place for place, value in enumerate(other) if value is not None}
        for place, value in enumerate(own):
            if place not in links and value in places and places[value] not in taken:
                links[place] = Link(place, places[value], key)
                taken.add(places[value])
    return list(links.values())


@dataclass(frozen=True, repr=False)
class BlindList:
    """One party's secret, and its ids in the order in which they are sent. None is padding."""

    secret: str
    ids: list[str | None]
    # For each match key, its value by id, where no other patient has that value. With no keys, the ids are compared.
    keys: list[dict[str, str]] = field(default_factory=list)

    @classmethod
    def of(cls, patient_ids: Sequence[str], bound: int, keys: Sequence[Mapping[str, str]] = ()) -> Self:
        if len(patient_ids) > bound:
            raise Refusal("This site has more patients than the study's alignment.max_patients.")
        ids = [*patient_ids, *[None] * (bound - len(patient_ids))]
        secrets.SystemRandom().shuffle(ids)
        return cls(secrets.token_hex(32), ids, [{id_: key[id_] for id_ in patient_ids if id_ in key} for key in keys])

    def without(self, gone: Collection[str]) -> Self:
        """Those who are `gone` become padding."""
        keys = [{id_: value for id_, value in key.items() if id_ not in gone} for key in self.keys]
        return replace(self, ids=[None if id_ in gone else id_ for id_ in self.ids], keys=keys)

    def offer(self) -> bytes:
        # Padding is hashed and blinded like an id, so it looks the same and takes as long. It is the same in every
        # offer, as the ids are: otherwise whoever got an offer twice could count the points that stayed.
        texts = [text or f"padding {self.secret} {n}" for n, text in enumerate(self._texts())]
        return b"".join(self._blind(_of_each(_hash_to_curve, texts, "Hashing patients")))

    def answer(self, offer: bytes) -> bytes:
        return b"".join(self._blind(_points(offer, len(self._texts())))) + self.offer()

    def links(self, answer: bytes) -> list[Link]:
        texts, bound = self._texts(), len(self.ids)
        points = _points(answer, 2 * len(texts))
        mine = [point if text else None for text, point in zip(texts, points, strict=False)]
        theirs, starts = self._blind(points[len(texts) :]), range(0, len(texts), bound)
        return in_turn([mine[at : at + bound] for at in starts], [theirs[at : at + bound] for at in starts])

    def shared(self, answer: bytes) -> dict[str, int]:
        """Each id whose patient both hold, and that patient's position in the other party's list."""
        return {str(self.ids[link.mine]): link.theirs for link in self.links(answer)}

    def _texts(self) -> list[str | None]:
        if not self.keys:
            return [None if id_ is None else f"id {id_}" for id_ in self.ids]
        return [f"key {n} {key[id_]}" if id_ in key else None for n, key in enumerate(self.keys) for id_ in self.ids]

    def _blind(self, points: Sequence[bytes]) -> list[bytes]:
        secret = bytes.fromhex(self.secret)
        try:
            return _of_each(partial(bindings.crypto_scalarmult, secret), points, "Aligning patients")
        except CryptoError:
            raise Refusal("An alignment message is malformed.") from None


def _of_each(operation: Callable[[Any], bytes], items: Sequence[Any], what: str) -> list[bytes]:
    starts = range(0, len(items), _AT_ONCE)
    parts = (items[start : start + _AT_ONCE] for start in track(starts, what))
    found = in_parallel(lambda part: list(map(operation, part)), parts, most=min(len(starts), _MOST_THREADS))
    return list(chain.from_iterable(found))


def _hash_to_curve(text: str) -> bytes:
    point = bindings.crypto_core_ed25519_from_uniform(hashlib.sha256(f"fedward alignment 1 {text}".encode()).digest())
    return bindings.crypto_sign_ed25519_pk_to_curve25519(point)


def _points(content: bytes, count: int) -> list[bytes]:
    if len(content) != count * _POINT:
        raise Refusal("An alignment message is malformed.")
    return [content[start : start + _POINT] for start in range(0, len(content), _POINT)]
