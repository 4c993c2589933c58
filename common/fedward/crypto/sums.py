"""Exact sums under CKKS: sites encrypt, the server adds, the key holder decrypts.

Values go on a fixed-point grid, and the decrypted sum is rounded back to it. So the sum is exact, and the CKKS error,
from which the secret key could be worked out (Li and Micciancio, 2021), is never published.
"""

import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from tenseal import sealapi

from fedward.errors import Refusal
from fedward.study.schema import MAX_SITES

# The 60-bit prime holds the sum: 26 bits a value, 10 for MAX_SITES, 21 of scale, and headroom. Overflow would be
# silent. SEAL checks that these parameters give 128-bit security.
_DEGREE = 4096
_PRIMES = [60, 49]
_SCALE = 2.0**21
LARGEST = 2**26
# The real and the imaginary part of each slot hold a value.
SLOTS = _DEGREE


@dataclass(frozen=True)
class Encrypted:
    """`length` values, each a whole number of steps of 2**exponent."""

    parts: tuple[bytes, ...]
    length: int
    exponent: int


def grid_for(bound: float) -> int:
    """The exponent of the finest grid that holds values up to `bound`."""
    return math.ceil(math.log2(bound / LARGEST))


def make_keys() -> tuple[bytes, bytes]:
    """A public and a secret key, tested on a sum before they are used."""
    generator = sealapi.KeyGenerator(_context())
    public = sealapi.PublicKey()
    generator.create_public_key(public)
    with _scratch() as path:
        keys = _dump(public, path), _dump(generator.secret_key(), path)
    probe = np.array([-LARGEST, 1.0, LARGEST])
    if not np.array_equal(decrypt(add([encrypt(probe, 0, keys[0])] * 2), keys[1]), 2 * probe):
        raise RuntimeError("The CKKS self-test failed.")
    return keys


def encrypt(values: np.ndarray, exponent: int, public_key: bytes) -> Encrypted:
    steps = np.rint(np.ldexp(values.astype(np.float64).ravel(), -exponent))
    if not (np.abs(steps) <= LARGEST).all():
        raise Refusal("A value does not fit the grid of the encrypted sum.")
    encoder, plain, cipher = sealapi.CKKSEncoder(_context()), sealapi.Plaintext(), sealapi.Ciphertext(_context())
    parts = []
    with _scratch() as path:
        encryptor = sealapi.Encryptor(_context(), _load(sealapi.PublicKey(), public_key, path))
        for slots in np.pad(steps, (0, -len(steps) % SLOTS)).view(complex).reshape(-1, SLOTS // 2):
            encoder.encode(slots.tolist(), _SCALE, plain)
            encryptor.encrypt(plain, cipher)
            parts.append(_dump(cipher, path))
    return Encrypted(tuple(parts), len(steps), exponent)


class RunningSum:
    """Adds vectors as they arrive, in the memory of one."""

    def __init__(self) -> None:
        self._ciphers: list[Any] = []
        self._shape: tuple[int, int] | None = None
        self._terms = 0

    def add(self, term: Encrypted) -> None:
        """Add a vector whole, or refuse it and stay as before."""
        if self._shape not in (None, (term.length, term.exponent)) or self._terms == MAX_SITES:
            raise Refusal("An encrypted vector does not match the others in its sum.")
        ciphers = _ciphers(term)
        evaluator = sealapi.Evaluator(_context())
        try:
            for cipher, total in zip(ciphers, self._ciphers, strict=bool(self._terms)):
                evaluator.add_inplace(cipher, total)
        except (ValueError, RuntimeError):
            raise Refusal("An encrypted vector cannot be added to the others in its sum.") from None
        self._ciphers, self._shape, self._terms = ciphers, (term.length, term.exponent), self._terms + 1

    def total(self) -> Encrypted:
        assert self._shape is not None
        with _scratch() as path:
            return Encrypted(tuple(_dump(cipher, path) for cipher in self._ciphers), *self._shape)


def add(terms: Iterable[Encrypted]) -> Encrypted:
    running = RunningSum()
    for term in terms:
        running.add(term)
    return running.total()


def decrypt(total: Encrypted, secret_key: bytes) -> np.ndarray:
    with _scratch() as path:
        decryptor = sealapi.Decryptor(_context(), _load(sealapi.SecretKey(), secret_key, path))
    encoder, plain = sealapi.CKKSEncoder(_context()), sealapi.Plaintext()
    ciphers = _ciphers(total)
    raw = np.zeros((len(ciphers), SLOTS // 2), complex)
    for slots, cipher in zip(raw, ciphers, strict=True):
        decryptor.decrypt(cipher, plain)
        slots[:] = encoder.decode_complex(plain)
    steps = np.rint(raw.view(float))
    if not (np.abs(raw.view(float) - steps) < 0.25).all() or not (np.abs(steps) <= MAX_SITES * LARGEST).all():
        raise Refusal("This is not a sum under this site's key.")
    return np.ldexp(steps.ravel()[: total.length] + 0.0, total.exponent)  # adding 0 drops the error's sign from -0


def _ciphers(vector: Encrypted) -> list[Any]:
    if len(vector.parts) != -(-vector.length // SLOTS) or abs(vector.exponent) > 200:
        raise Refusal("An encrypted vector is malformed.")
    with _scratch() as path:
        ciphers = [_load(sealapi.Ciphertext(), part, path) for part in vector.parts]
    if any(c.size() != 2 or c.scale != _SCALE or not c.is_ntt_form() for c in ciphers):
        raise Refusal("An encrypted vector is malformed.")
    return ciphers


@cache
def _context() -> Any:
    parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(_DEGREE)
    parameters.set_coeff_modulus(sealapi.CoeffModulus.Create(_DEGREE, _PRIMES))
    return sealapi.SEALContext(parameters, True, sealapi.SEC_LEVEL_TYPE.TC128)


@contextmanager
def _scratch() -> Iterator[Path]:
    """TenSEAL's binding of SEAL reads and writes only paths. On Linux this one is in memory, so no key meets a disk."""
    if hasattr(os, "memfd_create"):
        with os.fdopen(os.memfd_create("seal"), "rb") as memory:
            yield Path(f"/proc/self/fd/{memory.fileno()}")
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder) / "seal"


def _dump(item: Any, path: Path) -> bytes:
    item.save(str(path))
    return path.read_bytes()


def _load(item: Any, content: bytes, path: Path) -> Any:
    path.write_bytes(content)
    try:
        item.load(_context(), str(path))
    except (ValueError, RuntimeError, IndexError, MemoryError):
        raise Refusal("A key or an encrypted vector is malformed.") from None
    return item
