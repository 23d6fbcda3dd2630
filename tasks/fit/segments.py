"""Read a cloud once, into segments from which any worker can draw uniform samples.

A segment is raw float64 coordinates beside a Parquet file of the other columns. Its points are
grouped by class and split, and shuffled within each group. The i-th slice of a group, taken from
every segment, is then a uniform sample of the whole cloud, however its files were ordered.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orbitlib.files.locations import Location
from orbitlib.manifold.splits import split_of
from orbitlib.manifold.stream import Moments
from orbitlib.readers.clouds import Chunk, Piece, read_piece
from orbitlib.readers.clouds.table import DISOWNED
from orbitlib.store.parts import write_part
from orbitlib.store.schemas import SCHEMAS, conform
from tasks.cluster.context import Context, UnreadableOnNode

_SEGMENT_POINTS = 500_000
_SEGMENT_VALUES = 4_000_000
_VALIDATION_POINTS = 20_000


class Group(NamedTuple):
    """The points of one class and split within one segment."""

    segment: str
    label: str | None
    split: int
    start: int
    size: int

    @property
    def piece(self) -> int:
        return int(self.segment.partition("-")[0])


@dataclass(frozen=True)
class Segments:
    folder: Location
    dimension: int
    per_class: bool
    seed: int

    def counts(self, piece: int) -> Location:
        """A piece's groups and rejects. It is written after all of the piece's segments."""
        return self.folder / "segments" / f"{piece:06d}.json"

    def coordinates(self, segment: str, start: int, count: int) -> np.ndarray:
        width = 8 * self.dimension
        with (self.folder / "segments" / f"{segment}.f64").open() as source:
            content = source.read_at(count * width, start * width) if count else b""
        return np.frombuffer(content, "<f8").reshape(count, self.dimension)

    def details(self, segment: str) -> Location:
        return self.folder / "segments" / f"{segment}.parquet"

    def rejects(self, segment: str) -> Location:
        return self.folder / "segments" / f"{segment}.rejects.parquet"


def read_pieces(
    pieces: Sequence[tuple[int, Piece]], context: Context, segments: Segments
) -> list[None]:
    for number, piece in pieces:
        if not piece.file.location.exists():
            raise UnreadableOnNode(piece.file.location)
        groups: list[Group] = []
        rejected, left_out, disowned = {}, 0, dict.fromkeys(DISOWNED, 0)
        for index, chunks in enumerate(_bundled(read_piece(piece), context)):
            name = f"{number:06d}-{index:05d}"
            groups += _write_segment(
                name, chunks, segments, np.random.default_rng([segments.seed, number, index])
            )
            if len(rejects := pa.concat_tables(chunk.rejects for chunk in chunks)):
                rejects = rejects.append_column("source", pa.repeat(piece.file.name, len(rejects)))
                write_part(segments.rejects(name), conform(rejects, SCHEMAS["rejects"]))
                rejected[name] = len(rejects)
                for reason in DISOWNED:
                    disowned[reason] += pc.sum(pc.equal(rejects["reason"], reason)).as_py()
            left_out += sum(chunk.left_out for chunk in chunks)
            context.alive()
        counts = {"rejected": rejected, "left_out": left_out, "disowned": disowned}
        segments.counts(number).write(json.dumps({"groups": groups, **counts}).encode())
    return [None] * len(pieces)


def _bundled(chunks: Iterator[Chunk], context: Context) -> Iterator[list[Chunk]]:
    held: list[Chunk] = []
    for chunk in chunks:
        held.append(chunk)
        context.alive()
        rows = sum(len(chunk.rows) + len(chunk.rejects) for chunk in held)
        if rows >= _SEGMENT_POINTS or rows * chunk.points.shape[1] >= _SEGMENT_VALUES:
            yield held
            held = []
    if held:
        yield held


def _write_segment(
    name: str, chunks: list[Chunk], segments: Segments, generator: np.random.Generator
) -> list[Group]:
    points = np.concatenate([chunk.points for chunk in chunks])
    if not len(points):
        return []
    splits = split_of(points, segments.seed)
    details = {
        "source": pa.repeat(chunks[0].source, len(points)),
        "row": np.concatenate([chunk.rows for chunk in chunks]),
        "split": splits,
    }
    for column, attribute in (("label", "labels"), ("id", "ids")):
        texts = [getattr(chunk, attribute) for chunk in chunks]
        details[column] = (
            pa.nulls(len(points), pa.string()) if texts[0] is None else pa.concat_arrays(texts)
        )
    labels, keys = [None], splits.astype(np.int64)
    if segments.per_class:
        encoded = pc.dictionary_encode(details["label"], null_encoding="encode")
        labels, keys = encoded.dictionary.to_pylist(), 3 * encoded.indices.to_numpy() + keys
    order = generator.permutation(len(points))
    order = order[np.argsort(keys[order], kind="stable")]
    (segments.folder / "segments" / f"{name}.f64").write(
        points[order].astype("<f8", copy=False).tobytes()
    )
    write_part(segments.details(name), pa.table(details).take(order))
    found = zip(*np.unique(keys[order], return_index=True, return_counts=True), strict=True)
    return [Group(name, labels[k // 3], int(k % 3), int(start), int(n)) for k, start, n in found]


@dataclass(frozen=True)
class SegmentStream:
    """One class's groups, as the `PointStream` that a fit reads."""

    segments: Segments
    groups: Sequence[Group]
    context: Context

    def _of(self, split: int) -> list[Group]:
        return [group for group in self.groups if group.split == split]

    def _slice(self, split: int, index: int, slices: int) -> np.ndarray:
        """Groups are cut as if they lay end to end, so that small ones add up to a full share."""
        parts, before = [np.empty((0, self.segments.dimension))], 0
        for group in self._of(split):
            shift = before % slices
            first, last = ((group.size * i + shift) // slices for i in (index, index + 1))
            if last > first:
                parts.append(
                    self.segments.coordinates(group.segment, group.start + first, last - first)
                )
            before += group.size
        points = np.concatenate(parts)
        self.context.alive()
        return points[np.random.default_rng([self.segments.seed, index]).permutation(len(points))]

    @cached_property
    def moments(self) -> Moments:
        total = Moments.of(np.empty((0, self.segments.dimension)))
        for group in self._of(0):
            total += Moments.of(self.segments.coordinates(group.segment, group.start, group.size))
            self.context.alive()
        return total

    @property
    def shards(self) -> int:
        values = sum(group.size for group in self._of(0)) * self.segments.dimension
        return max(1, -(-values // (2 * _SEGMENT_VALUES)))

    @cached_property
    def validation(self) -> np.ndarray:
        return self.sample(
            1, min(_VALIDATION_POINTS, 2 * _SEGMENT_VALUES // self.segments.dimension)
        )

    def sample(self, split: int, most: int) -> np.ndarray:
        """Shuffled, and uniform over the split."""
        return self._slice(split, 0, max(1, -(-sum(g.size for g in self._of(split)) // most)))

    def shard(self, index: int, /) -> np.ndarray:
        return self._slice(0, index, self.shards)
