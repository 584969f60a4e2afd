"""The coordinator: answers from cubes, prunes by manifest and index, shares the rest out to workers, and merges."""

import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from trueup.errors import TransientError, TrueupError
from trueup.logs import cube, worker
from trueup.logs.bucket import VanishedError
from trueup.logs.columns import Kind, either, kinds_of, merged
from trueup.logs.conditions import NOTHING, Condition
from trueup.logs.files import LANDING, DataFile, landed, opened
from trueup.logs.index import FileIndex
from trueup.logs.inputs import UnreadableError
from trueup.logs.manifest import Manifest, snapshot
from trueup.logs.pools import Invoke
from trueup.logs.questions import Groups, Hit, Question, add
from trueup.logs.stream import Stream

_TASK_FILES = 16
_TASK_BYTES = 64 << 20
_ATTEMPTS = 4


@dataclass
class Answer:
    hits: list[Hit] = field(default_factory=list)
    groups: Groups = field(default_factory=dict)
    stored_files: int = 0
    stored_bytes: int = 0
    from_cubes: int = 0
    files: int = 0
    row_groups: int = 0
    bytes: int = 0
    """Of data, indexes and manifests together."""
    unreadable: int = 0
    """Lines in a shipper's files that the compactor will set aside."""


class Coordinator:
    """Threads may share one. Each question has its own workers."""

    def __init__(self, stream: Stream, invoke: Invoke, workers: int) -> None:
        self.stream, self._invoke, self._workers = stream, invoke, workers
        self._known: Manifest | None = None

    def ask(self, question: Question, workers: int | None = None) -> Answer:
        """If a file is swept away meanwhile, everything is asked again of the files that replaced it."""
        for _ in range(10):
            try:
                return self._ask(question, workers or self._workers)
            except VanishedError as error:
                gone = error
        raise TrueupError(f"{gone} Its rows are in no other file, so there is no whole answer. Restore it.")

    def _ask(self, question: Question, workers: int) -> Answer:
        bucket = self.stream.bucket.counting()
        now = snapshot(bucket, self._known)
        self._known, every = now.manifest, now.files
        answer = Answer(stored_files=len(every), stored_bytes=sum(file.size for file in every))
        asked = {file.path: question.condition.narrowed(file.first, file.last, file.fields) for file in every}
        waiting = [file for file in every if asked[file.path] != NOTHING]
        if not question.order:
            alike = defaultdict[Condition, list[str]](list)
            for file in waiting:
                if cube.can_answer(file, asked[file.path], question.by, question.step):
                    alike[asked[file.path]].append(file.path)
            cubes = now.manifest.cubes(bucket) if alike else {}
            for condition, paths in alike.items():
                cells = merged([cube.opened(cubes[path]) for path in paths])
                add(answer.groups, replace(question, condition=condition).counted(cells).items())
            answered = {path for paths in alike.values() for path in paths}
            waiting, answer.from_cubes = [file for file in waiting if file.path not in answered], len(answered)
        answer.bytes = bucket.bytes_read
        self._share_out(
            question, sorted(waiting, key=lambda f: question.promise(f.first, f.last)), asked, answer, workers
        )
        return answer

    def _share_out(
        self, question: Question, waiting: list[DataFile], asked: dict[str, Condition], answer: Answer, workers: int
    ) -> None:
        """The first rows are looked for in waves that double, as the newest file often has them all."""

        def pruned(file: DataFile) -> tuple[DataFile, set[int] | None, int]:
            bucket = self.stream.bucket.counting()
            groups = FileIndex(bucket, file).groups(asked[file.path]) if file.index else None
            return file, groups, bucket.bytes_read

        size = 1 if question.order else len(waiting)
        with ThreadPoolExecutor(workers) as pool:
            while waiting and not question.is_settled(answer.hits, waiting[0].first, waiting[0].last):
                wave, waiting, size = list(pool.map(pruned, waiting[:size])), waiting[size:], 2 * size
                answer.bytes += sum(read for _, _, read in wave)
                tasks = _tasks([(file, groups) for file, groups, _ in wave if groups != set()], workers)
                for part in pool.map(partial(self._run, question), tasks):
                    answer.hits = question.best([*answer.hits, *(Hit(*hit) for hit in part["hits"])])
                    add(answer.groups, ((tuple(key), count) for key, count in part["groups"]))
                    for name in ("files", "row_groups", "bytes", "unreadable"):
                        setattr(answer, name, getattr(answer, name) + part[name])

    def _run(self, question: Question, files: list[Any]) -> dict[str, Any]:
        bucket = self.stream.bucket
        task = {"format": worker.FORMAT, "url": bucket.url, "endpoint": bucket.endpoint, "time": self.stream.time}
        for attempt in range(_ATTEMPTS):
            try:
                part = self._invoke(task | {"question": asdict(question), "files": files})
                if "error" in part:
                    raise worker.ERRORS[part["kind"]](part["error"])
                return part
            except VanishedError:
                raise
            except TransientError as error:
                failure = error
                time.sleep(0.1 * 2**attempt)
        raise TransientError(f"A worker failed {_ATTEMPTS} times, so there is no whole answer. {failure}")

    def kinds(self) -> dict[str, Kind]:
        """Every field that a line has. Files that are not compacted have to be opened for it."""
        bucket, found = self.stream.bucket, dict[str, Kind]()
        for _ in range(10):
            with suppress(VanishedError):
                for file in snapshot(bucket, self._known).files:
                    for fields in _fields_of(self.stream, file):
                        found |= {name: either(found.get(name, kind), kind) for name, kind in fields.items()}
                break
        return found


def _fields_of(stream: Stream, file: DataFile) -> Iterator[dict[str, Kind]]:
    if file.path.startswith(LANDING):
        with suppress(UnreadableError):
            yield from (kinds_of(piece.rows.schema) for piece in landed(stream.bucket, file, stream.time))
    else:
        yield file.fields or kinds_of(opened(stream.bucket, file).schema_arrow)


def _tasks(chosen: list[tuple[DataFile, set[int] | None]], workers: int) -> list[list[Any]]:
    tasks, room, most = list[list[Any]](), 0, min(_TASK_FILES, -(-len(chosen) // workers))
    for file, groups in chosen:
        if not tasks or room < file.size or len(tasks[-1]) >= most:
            tasks.append([])
            room = _TASK_BYTES
        described = {name: getattr(file, name) for name in ("path", "size", "first", "last", "footer", "tag")}
        tasks[-1].append([described, None if groups is None else sorted(groups)])
        room -= file.size
    return tasks
