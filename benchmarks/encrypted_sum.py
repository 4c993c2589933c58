"""Ten sites encrypt and serialise, the server adds, the key holder decrypts. The peer is TenSEAL's CKKS vector with
NVIDIA FLARE's default parameters."""

import sys
from contextlib import contextmanager
from functools import reduce

import numpy as np
import tenseal

from fedward.crypto import sums

SITES = 10
VALUES = {"small": 8192, "large": 360_000}


@contextmanager
def row(size):
    vectors = np.random.default_rng(0).uniform(-1, 1, (SITES, VALUES[size]))
    public, secret = sums.make_keys()
    context = tenseal.context(tenseal.SCHEME_TYPE.CKKS, 8192, coeff_mod_bit_sizes=[60, 40, 40], n_threads=1)
    context.global_scale = 2**40

    def ours():
        sums.decrypt(sums.add(sums.encrypt(vector, sums.grid_for(1), public) for vector in vectors), secret)

    def encrypt(vector):
        return [tenseal.ckks_vector(context, vector[i : i + 4096]).serialize() for i in range(0, len(vector), 4096)]

    def peer():
        for parts in zip(*map(encrypt, vectors), strict=True):
            total = reduce(tenseal.CKKSVector.add_, (tenseal.ckks_vector_from(context, part) for part in parts))
            tenseal.ckks_vector_from(context, total.serialize()).decrypt()

    sizes = [
        sum(map(len, parts)) / VALUES[size]
        for parts in (sums.encrypt(vectors[0], 0, public).parts, encrypt(vectors[0]))
    ]
    print(f"bytes a value: ours {sizes[0]:.1f}, peer {sizes[1]:.1f}", file=sys.stderr)
    yield ours, peer


ROWS = {"encrypted_sum": row}
