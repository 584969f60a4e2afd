"""The full-text index, in which a document is a row group.

Tantivy opens an index whole, so a file's terms are dealt out by hash into many small ones, and a search fetches only
the shard that its word is in. A term is 24 bits of a token's hash: a collision costs one needless row group.
"""

import io
import math
import os
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import tantivy

from trueup.logs.bucket import Bucket
from trueup.logs.columns import text_of
from trueup.logs.conditions import Condition
from trueup.logs.files import DataFile
from trueup.logs.stream import Sizes
from trueup.logs.terms import Hashes, hashed

_MOST_PROBES = 3
_BUILDERS = 3
_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # a busy disk would hold every probe up


@contextmanager
def _folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="trueup-index-", dir=_IN_MEMORY, ignore_cleanup_errors=True) as parent:
        (folder := Path(parent) / "open").mkdir()
        try:
            yield folder
        finally:  # Tantivy's watcher thread may yet put a lock file there
            folder.rename(folder.with_name("closed"))


def _schema() -> tantivy.Schema:
    builder = tantivy.SchemaBuilder()
    builder.add_text_field("terms", tokenizer_name="whitespace", index_option="basic")
    builder.add_integer_field("group", stored=True)
    return builder.build()


def _shard_of(hashes: Hashes, shards: int) -> Hashes:
    """By the top bits, so that sorted hashes are in the order of their shards."""
    return ((hashes >> np.uint64(48)) * np.uint64(shards)) >> np.uint64(16)


def _spelled(hashes: Hashes) -> str:
    letters = np.full((len(hashes), 5), ord(" "), np.uint8)
    for n in range(4):
        letters[:, n] = ((hashes >> np.uint64(24 + 6 * n)) & np.uint64(63)) + np.uint64(ord("0"))
    return letters.tobytes().decode()


def built(rows: pa.Table, fields: Sequence[str], sizes: Sizes) -> list[bytes]:
    """A file's shards."""
    groups = []
    for start in range(0, len(rows), sizes.group_rows):
        group = rows[start : start + sizes.group_rows]
        texts = pa.concat_arrays([pa.array([], pa.string()), *(text_of(group, field).unique() for field in fields)])
        groups.append(_distinct(hashed(texts)[0]))
    shards = min(max(math.ceil(len(_distinct(np.concatenate(groups))) / sizes.shard_terms), 1), 1 << 16)
    dealt = [np.split(each, np.searchsorted(_shard_of(each, shards), np.arange(1, shards))) for each in groups]
    with ThreadPoolExecutor(_BUILDERS) as threads:
        return list(threads.map(_shard, zip(*dealt, strict=True)))


def _distinct(hashes: Hashes) -> Hashes:
    hashes = np.sort(hashes)
    return np.concatenate([hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]]])


def _shard(groups: Sequence[Hashes]) -> bytes:
    packed = io.BytesIO()
    with _folder() as folder, zipfile.ZipFile(packed, "w") as archive:
        index = tantivy.Index(_schema(), str(folder))
        index.config_reader("manual")
        writer = index.writer(50_000_000, 1)
        for number, hashes in enumerate(groups):
            writer.add_document(tantivy.Document(terms=_spelled(hashes), group=number))
        writer.commit()
        writer.wait_merging_threads()
        for path in folder.glob("[!.]*"):
            archive.write(path, path.name)
    return packed.getvalue()


class FileIndex:
    def __init__(self, bucket: Bucket, file: DataFile) -> None:
        self._bucket, self._file, self._found = bucket, file, dict[int, set[int]]()

    def groups(self, condition: Condition) -> set[int] | None:
        """The row groups that may hold a match, or None for all."""
        if condition.op == "and":
            found = None
            for part in condition.parts:
                if found != set() and (own := self.groups(part)) is not None:
                    found = own if found is None else found & own
            return found
        if condition.op == "or":
            each = list(map(self.groups, condition.parts))
            return None if None in each else set[int]().union(*filter(None, each))
        if condition.op in ("words", "equals") and self._file.fields.get(condition.field) == "text":
            return self._with_tokens(str(condition.value))
        return None

    def _with_tokens(self, text: str) -> set[int] | None:
        """The longest tokens are taken to be the rarest."""
        hashes, lengths = hashed(pa.array([text]))
        found = None
        for token in hashes[np.argsort(-lengths, kind="stable")[:_MOST_PROBES]].tolist():
            if found is None or len(found) > 1:
                if token not in self._found:
                    self._found[token] = self._probe(np.array([token], np.uint64))
                found = self._found[token] if found is None else found & self._found[token]
        return found

    def _probe(self, token: Hashes) -> set[int]:
        bounds = self._file.shards
        shard = int(_shard_of(token, len(bounds) - 1)[0])
        packed = self._bucket.read(self._file.index, bounds[shard], bounds[shard + 1])
        with _folder() as folder:
            zipfile.ZipFile(io.BytesIO(packed)).extractall(folder)
            index = tantivy.Index.open(str(folder))
            searcher = index.searcher()
            query = tantivy.Query.term_query(index.schema, "terms", _spelled(token).strip(), "basic")
            hits = searcher.search(query, searcher.num_docs, count=False).hits
            return {searcher.doc(address)["group"][0] for _, address in hits}
