"""Text as hashes of its tokens, a column at a time. A token is a run of letters and digits, in any case."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
_FOLDED = bytes(byte if byte > 127 else ord(chr(byte).lower()) * chr(byte).isalnum() for byte in range(256))
_MASKS = np.array([(1 << 8 * n) - 1 for n in range(9)], np.uint64)
_ODD = np.uint64(0x9E3779B97F4A7C15)


def hashed(texts: pa.Array) -> tuple[Hashes, NDArray[np.int64]]:
    """Each token's hash and length. The hash reads three words of it, so long tokens may share one."""
    texts = texts.drop_null()
    if (foreign := pc.invert(pc.string_is_ascii(texts))).true_count:
        folded = pc.replace_substring_regex(pc.utf8_lower(pc.utf8_upper(texts.filter(foreign))), r"[^\pL\pN]+", " ")
        texts = pc.replace_with_mask(texts, foreign, folded)
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(texts)], texts), " ")[0].as_buffer().to_pybytes()
    data = b"\0" + joined.translate(_FOLDED) + bytes(16)
    inside = np.frombuffer(data, np.uint8) != 0
    edges = np.flatnonzero(inside[1:] != inside[:-1]) + 1
    starts, lengths = edges[::2], edges[1::2] - edges[::2]
    words: Hashes = np.ndarray((len(data) - 8,), "<u8", data, strides=(1,))
    hashes = (words[starts] & _MASKS[np.minimum(lengths, 8)]) * _ODD
    if len(long := np.flatnonzero(lengths > 8)):
        beyond, mixed = lengths[long] - 8, hashes[long] + lengths[long].astype(np.uint64)
        for offset in (beyond // 2, beyond):
            mixed = (mixed ^ (mixed >> np.uint64(29)) ^ words[starts[long] + offset]) * _ODD
        hashes[long] = mixed
    return (hashes ^ (hashes >> np.uint64(32))) * _ODD, lengths
