"""What notes and photographs share: a frozen backbone, a cache of its output, and a public reference."""

import functools
import hashlib
import shutil
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import Field, model_validator
from safetensors.numpy import load_file

from fedward.cores import Result, in_parallel
from fedward.errors import FedwardError
from fedward.files import naming
from fedward.inputs.reader import Features, Reader, Sample, Unusable
from fedward.inputs.reference import apply_reference, unit
from fedward.progress import track
from fedward.study.modalities import QUALITY_INDICATORS, Modality

# Raise this when the same input and settings come to give other numbers: it retires every cache.
FEATURES_VERSION = 2
REFERENCE = "reference.safetensors"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Each may hold a decoded photograph. Further cores go to the backbone's own operations.
_MOST_THREADS = 8


class Ambiguous(Unusable):
    """An input could be read in more than one way. Like such a cell, it is an error until the mapping says which."""


class EmbeddedModality(Modality):
    """A modality that a frozen backbone turns into a vector."""

    # A folder, or a model on the hub. `name@commit` pins its revision; the shipped models are pinned without that.
    backbone: str
    # The backbone's output width.
    dimensions: int = Field(ge=1, le=4096)
    # A folder of unlabelled public examples. Features are centred on their mean.
    reference: str | None = None
    # Keep only this many of the reference's principal components.
    components: int | None = Field(None, ge=1)
    # 0 leaves the reference's strongest directions as they are; 1 evens them out.
    whitening: float = Field(0, ge=0, le=1)

    def shape(self) -> tuple[int, ...]:
        return (self.components or self.dimensions,)

    @model_validator(mode="after")
    def _projection_is_possible(self) -> Self:
        if self.reference is None and (self.components or self.whitening):
            raise ValueError("components and whitening need a reference")
        if (self.components or 0) > self.dimensions:
            raise ValueError(f"components ({self.components}) is above dimensions ({self.dimensions})")
        return self


Spec = TypeVar("Spec", bound=EmbeddedModality)
# From prepared inputs to a row each: the backbone's vector, then the quality indicators.
Encode = Callable[[list[Any]], np.ndarray]


class Backbone(ABC, Generic[Spec]):
    """A frozen model of one modality, and its files among the assets."""

    batch: ClassVar[int]
    # Files of a reference folder that are examples.
    suffixes: ClassVar[tuple[str, ...]]
    # The distributions that prepare an input. Another version of one may prepare it otherwise.
    libraries: ClassVar[tuple[str, ...]] = ()

    def __init__(self, name: str, spec: Spec, assets: Path) -> None:
        self.name, self.spec, self.assets = name, spec, assets

    @abstractmethod
    def files(self) -> tuple[str, ...]:
        """What `fetch` writes."""

    @abstractmethod
    def fetch(self) -> None:
        """Write the public files. This alone may use the network."""

    @abstractmethod
    def load(self) -> Encode: ...

    @abstractmethod
    def prepare(self, content: bytes) -> Any:
        """One input as `Encode` takes it. Raises Unusable."""

    @abstractmethod
    def blank(self) -> Any:
        """A prepared input to try the model on."""

    def path(self, file: str) -> Path:
        return self.assets / f"{self.name}.{file}"

    def encode(self, encode: Encode, prepared: list[Any]) -> np.ndarray:
        output = encode(prepared).astype(np.float32)
        if (width := output.shape[1] - QUALITY_INDICATORS) != self.spec.dimensions:
            raise FedwardError(f"modalities.{self.name}: the backbone gives {width} numbers. Set dimensions: {width}.")
        return output

    def fingerprint(self) -> bytes:
        """Of all that decides an input's output, beside the input itself."""
        digest = hashlib.sha256(repr([FEATURES_VERSION, *map(version, self.libraries)]).encode())
        digest.update(self.spec.model_dump_json(exclude={"reference", "components", "whitening"}).encode())
        for file in self.files():
            with self._required(file).open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.digest()

    def reference(self) -> dict[str, np.ndarray]:
        return load_file(self._required(REFERENCE)) if self.spec.reference else {}

    def _required(self, file: str) -> Path:
        if not (path := self.path(file)).is_file():
            raise FedwardError(f"{path} is missing. It is one of the public files that come with a kit or a model.")
        return path


class _Waiting(NamedTuple):
    """An input that the cache lacks, and its place there."""

    row: int
    entry: Path | None
    prepared: Any


class EmbeddedReader(Reader, ABC):
    """A sample's inputs are averaged, each weighted by its quality, so a bad retake does not spoil a good one."""

    backbone: ClassVar[type[Backbone[Any]]]

    @abstractmethod
    def content(self, row: int) -> bytes:
        """The input that a row holds or names. Raises Unusable."""

    def with_assets(self, assets: Path) -> Backbone[Any]:
        return self.backbone(self.name, self.spec, assets)

    def problems(self) -> dict[int, str]:
        backbone, problems = self.with_assets(Path()), dict[int, str]()
        rows = track(range(len(self.keys)), f"Checking {self.name}")
        for _ in self._usable(lambda _row, content: backbone.prepare(content), rows, problems):
            pass
        return problems

    def _usable(
        self, read: Callable[[int, bytes], Result], rows: Iterable[int], problems: dict[int, str]
    ) -> Iterator[tuple[int, Result]]:
        """What `read` makes of each row's content, on several threads. The other rows go to `problems`."""

        def attempt(row: int) -> tuple[int, Result | Unusable]:
            try:
                return row, read(row, self.content(row))
            except Unusable as problem:
                return row, problem

        with warnings.catch_warnings(action="ignore"):  # or the end of one decoder would lift another's filter
            for row, found in in_parallel(attempt, rows, most=_MOST_THREADS if self.slow_to_check else 1):
                if isinstance(found, Unusable):
                    problems[row] = self._reason(row, found)
                else:
                    yield row, found

    def _reason(self, row: int, problem: Unusable) -> str:
        if isinstance(problem, Ambiguous):
            where = f"{self.table.source}, row {self.table.frame.index[row]}"
            raise FedwardError(f"{where}: {self.explain(row, str(problem))}.") from None
        return str(problem)

    def features(self, groups: Sequence[np.ndarray], assets: Path, cache: Path | None) -> Features:
        backbone, problems = self.with_assets(assets), dict[int, str]()
        rows = sorted({int(row) for group in groups for row in group})
        outputs = self._outputs(backbone, rows, cache, problems)
        statistics = backbone.reference()
        usable = ([outputs[row] for row in group if row in outputs] for group in groups)
        found: list[Sample] = [pooled(np.stack(own), statistics) if own else None for own in usable]
        return found, problems

    def _outputs(
        self, backbone: Backbone[Any], rows: list[int], cache: Path | None, problems: dict[int, str]
    ) -> dict[int, np.ndarray]:
        """Each usable row's backbone output. The model is loaded only if the cache lacks one."""
        fingerprint, load = backbone.fingerprint(), functools.cache(backbone.load)
        patients, outputs = self.keys["patient_id"].to_numpy(), dict[int, np.ndarray]()

        def read(row: int, content: bytes) -> np.ndarray | _Waiting:
            (name := hashlib.sha256(fingerprint)).update(content)
            entry = _patient_cache(cache, patients[row]) / name.hexdigest() if cache else None
            stored = _read_entry(entry) if entry else None
            return _Waiting(row, entry, backbone.prepare(content)) if stored is None else stored

        def not_cached() -> Iterator[_Waiting]:
            for row, found in self._usable(read, track(rows, f"Features of {self.name}"), problems):
                if isinstance(found, _Waiting):
                    load()  # once, on the caller's thread
                    yield found
                else:
                    outputs[row] = found

        def encode(batch: list[_Waiting]) -> dict[int, np.ndarray]:
            found = list(zip(batch, backbone.encode(load(), [each.prepared for each in batch]), strict=True))
            for each, output in found:
                if each.entry:
                    _write_entry(each.entry, output)
            return {each.row: output for each, output in found}

        waiting = not_cached()
        for encoded in in_parallel(encode, iter(lambda: [*islice(waiting, backbone.batch)], []), most=_MOST_THREADS):
            outputs.update(encoded)
        return outputs


def pooled(outputs: np.ndarray, reference: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """A sample's features and quality, from the backbone's output for each of its inputs."""
    vectors, quality = np.hsplit(outputs, [-QUALITY_INDICATORS])
    weights = quality.prod(axis=1) + 1e-3
    return unit(weights @ apply_reference(vectors, reference)), weights @ quality / weights.sum()


def purge_cache(cache: Path, patient_id: str) -> None:
    """Remove all backbone output of one patient."""
    if (folder := _patient_cache(cache, patient_id)).exists():
        shutil.rmtree(folder)


def _patient_cache(cache: Path, patient_id: str) -> Path:
    return cache / hashlib.sha256(patient_id.encode()).hexdigest()[:32]


def _write_entry(entry: Path, output: np.ndarray) -> None:
    """Nothing waits for the disk. An entry that a crash has spoilt fails its checksum, and is computed again."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    entry.touch(0o600)
    values = output.astype("<f4").tobytes()
    with naming(entry):
        entry.write_bytes(hashlib.sha256(values).digest() + values)


def _read_entry(entry: Path) -> np.ndarray | None:
    stored = entry.read_bytes() if entry.is_file() else b""
    checksum, values = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return np.frombuffer(values, "<f4") if hashlib.sha256(values).digest() == checksum else None
