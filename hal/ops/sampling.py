"""Random sampling. Equal seeds give the samples of Android's reference driver."""

import secrets

import numpy as np

from nnhal.hal.enums import OperationType
from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Value
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.rules import require_at_least, require_shape
from nnhal.hal.ops.signature import FLOATS, Signature
from nnhal.hal.tensor import Array, Shape

_WORD = 0xFFFFFFFF


def philox(key: int, stream: int, blocks: int) -> Array:
    """The first blocks of Philox4x32-10, four words each. numpy's own Philox is the 4x64 one."""
    counter: Array = np.arange(blocks, dtype=np.uint64)
    a: Array = counter & _WORD
    b: Array = counter >> 32
    c, d = np.full_like(counter, stream & _WORD), np.full_like(counter, stream >> 32 & _WORD)
    for done in range(10):
        low_key, high_key = (key + done * 0x9E3779B9) & _WORD, ((key >> 32) + done * 0xBB67AE85) & _WORD
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ low_key, second & _WORD, first >> 32 ^ d ^ high_key, first & _WORD
    return np.stack([a, b, c, d], axis=1)


def _samples_shape(logits: Value, samples: int, seeds: Value) -> Shape:
    require_at_least(1, classes=logits.dims[1], samples=samples)
    require_shape("seeds", seeds, 2)
    return logits.dims[0], samples


@operator(
    OperationType.RANDOM_MULTINOMIAL,
    Signature("logits: T[2], samples: int, seeds: TENSOR_INT32 -> TENSOR_INT32", T=FLOATS),
    shape=_samples_shape,
    real=True,
    pure=False,
)
def random_multinomial(logits: Array, samples: int, seeds: Array) -> Array:
    """Seeds of (0, 0) draw fresh entropy. A logit that is not finite is never chosen."""
    batches, classes = logits.shape
    if not (finite := np.isfinite(logits)).all():
        logits = np.where(finite, logits, -np.inf)
    largest = logits.max(axis=1, keepdims=True)
    require(np.isfinite(largest).all(), "each row of logits must hold a finite number")
    cumulative = logits.astype(np.float64)
    cumulative -= largest
    np.exp(cumulative, out=cumulative).cumsum(axis=1, out=cumulative)

    key, stream = seeds.tolist() if seeds.any() else (secrets.randbits(64), secrets.randbits(64))
    high, low = philox(key, stream, (batches * samples + 1) // 2).reshape(-1, 2)[: batches * samples].T
    uniform = ((high & 0xFFFFF) << 32 | low) / 2**52
    targets = uniform.reshape(batches, samples) * cumulative[:, -1:]

    # A binary search in every row at once, for the first running sum that exceeds each target.
    starts = np.arange(batches)[:, None] * classes
    reached, remaining = starts.repeat(samples, axis=1), classes
    while half := remaining // 2:
        reached += half * (cumulative.take(reached + (half - 1)) <= targets)
        remaining -= half
    return np.asarray(reached - starts)
