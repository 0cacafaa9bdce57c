"""Represents sets of tokens as bit masks: token t is bit t % 8 of byte t // 8."""

import functools
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.uint8]  # [mask_bytes(vocabulary)]


def mask_bytes(vocab_size: int) -> int:
    return -(-vocab_size // 32) * 4  # Backends write whole 32-bit words.


def mask_of(tokens: Iterable[int], vocab_size: int) -> Mask:
    bits = np.zeros(8 * mask_bytes(vocab_size), bool)
    bits[np.fromiter(tokens, np.int64)] = True
    return np.packbits(bits, bitorder="little")


@functools.lru_cache(maxsize=512)
def shared_mask_of(tokens: frozenset[int], vocab_size: int) -> Mask:
    """Returns a cached, read-only mask of the tokens."""
    mask = mask_of(tokens, vocab_size)
    mask.flags.writeable = False
    return mask


def tokens_of(mask: Mask) -> NDArray[np.intp]:
    return np.flatnonzero(np.unpackbits(mask, bitorder="little"))


def count(mask: Mask) -> int:
    return int(np.bitwise_count(mask).sum())


def only_token(mask: Mask) -> int | None:
    """Returns the token of a mask that has just one."""
    if np.count_nonzero(mask) != 1:
        return None
    bits = int(mask[byte := int(mask.argmax())])
    return None if bits & (bits - 1) else 8 * byte + bits.bit_length() - 1


def holds(mask: Mask, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)
