"""Imports on a cluster, where each task reads one segment of the input and writes it directly to the store.

To know where to write, a task needs the sizes of all earlier segments. For dense features, Parquet's footers
give them; otherwise an extra pass over the input measures them. A zarr chunk that spans two segments is
assembled and written by the driver. The store is the same as a single process would write, and a lost task is
run again.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dpoly.engine.protocol import Backend
from dpoly.engine.share import count_progress
from dpoly.ingest.holdout import Splitter
from dpoly.ingest.sinks import Extent, Sink, Storing, Totals, write_parts
from dpoly.models.schema import Schema
from dpoly.readers.stream import Rows, Section
from dpoly.sources.timeline import Clock, Timeline
from dpoly.store.drafts import Draft
from dpoly.store.placing import DraftArray, Edge, Joiner, Placer

# Consecutive sections of the input, which one task reads.
Segment = list[Section]
# A segment's position in one store: the total size of all earlier segments, and that total including this
# one.
Span = tuple[Extent, Extent]


def write_on_cluster(
    cluster: Backend,
    segments: list[Segment],
    schema: Schema,
    example: Rows,
    storing: Storing,
    drafts: Sequence[Draft],
    splitter: Splitter,
    progress: Callable[[int], None],
) -> Totals:
    """Writes all segments to the unfinished stores `drafts`, with one cluster task for each segment.

    `example` is a batch of rows from which the names, dtypes and trailing shapes of the store's arrays are
    taken.
    """
    samples: dict[str, Any] = {}
    Sink(samples.__setitem__, storing.dtype).add(example, slice(None))
    shared = cluster.share(schema)
    extents = _extents(cluster, segments, shared, storing, splitter, len(drafts), samples)
    ends = list(
        itertools.accumulate(
            extents, lambda a, b: [x + y for x, y in zip(a, b, strict=True)], initial=[Extent()] * len(drafts)
        )
    )
    arrays = [_created(draft, samples, extent) for draft, extent in zip(drafts, ends[-1], strict=True)]
    joiners = [{name: Joiner(array) for name, array in side.items()} for side in arrays]
    shared_splitter, totals = cluster.share(splitter), Totals([Extent()] * len(drafts))
    inputs = (
        (shared, shared_splitter, segment, list(zip(*span, strict=True)))
        for segment, span in zip(segments, itertools.pairwise(ends), strict=True)
    )
    for more, edges in cluster.map(partial(import_segment, storing, arrays), inputs):
        for side, name, edge in edges:
            joiners[side][name].add(edge)
        totals += more
        progress(totals.rows)
    return totals


def _extents(
    cluster: Backend,
    segments: list[Segment],
    schema: Any,
    storing: Storing,
    splitter: Splitter,
    sides: int,
    samples: dict[str, Any],
) -> list[list[Extent]]:
    """For each segment, its size in each of the `sides` stores (training, and perhaps test).

    The input is read only if the sizes cannot be computed from known row counts. If the split is by group,
    this also numbers the groups in `splitter`, in order of first appearance.
    """
    sparse, grouped = "X/data" in samples, sides > 1 and "group" in samples
    counts = [[section.rows for section in segment] for segment in segments]

    def measured(sides: int, starts: Sequence[int]) -> Iterator[tuple[list[Extent], list[Any]]]:
        shared = cluster.share(splitter)
        inputs = ((schema, shared, segment, start) for segment, start in zip(segments, starts, strict=False))
        return cluster.map(partial(measure_segment, storing, sides, grouped and sides == 1), inputs)

    if grouped or sparse and sides == 1 or any(None in each for each in counts):
        whole = []
        for extent, groups in measured(1, [0] * len(segments)):
            whole.append(extent)
            splitter.number_groups(groups)
    else:
        whole = [[Extent(sum(filter(None, each)))] for each in counts]
    if sides == 1:
        return whole
    starts = list(itertools.accumulate((extent.rows for (extent,) in whole), initial=0))
    if grouped or sparse or splitter.reads_values:
        return [extents for extents, _ in measured(sides, starts)]
    held = (
        splitter.from_row(start).is_test(stop - start, None) for start, stop in itertools.pairwise(starts)
    )
    return [[Extent(int((~test).sum())), Extent(int(test.sum()))] for test in held]


def _created(draft: Draft, samples: dict[str, Any], extent: Extent) -> dict[str, DraftArray]:
    """Creates a store's arrays at their final size `extent`, with the dtypes and trailing shapes of `samples`."""
    arrays = {}
    for name, sample in samples.items():
        array = draft.array(name, (_length(name, extent), *sample.shape[1:]), sample.dtype, sample=sample)
        arrays[name] = DraftArray(draft.url, name, array.metadata)
    return arrays


def _length(name: str, extent: Extent) -> int:
    """The length of the store's array `name` for rows of the given extent.

    The CSR array indptr has one entry more than there are rows. That leading 0 is written together with the
    first row, so the length is 0 for no rows.
    """
    if name == "X/indptr":
        return extent.rows + bool(extent.rows)
    return extent.stored if name.startswith("X/") else extent.rows


def _checked_parts(storing: Storing, schema: Schema, segment: Segment) -> Iterator[Rows]:
    for part in (part for section in segment for part in section.parts(schema)):
        yield storing.checked(schema, part)
        count_progress()


def segment_timeline(storing: Storing, clock: Clock, schema: Schema, segment: Segment) -> list[Timeline]:
    """A list that holds the `Timeline` of the segment's rows, or an empty list if the segment has no rows."""
    parts = (rows for rows in _checked_parts(storing, schema, segment) if rows.X.shape[0])
    each = (Timeline.of(clock(rows.X), rows.values.get("group")) for rows in parts)
    return list(deque(itertools.accumulate(each), maxlen=1))


def measure_segment(
    storing: Storing,
    sides: int,
    list_groups: bool,
    schema: Schema,
    splitter: Splitter,
    segment: Segment,
    start: int,
) -> tuple[list[Extent], list[Any]]:
    """Reads a segment without writing it, and returns its size in each store and a list of its groups.

    `start` is the number of the segment's first row in the whole input. The groups are in order of first
    appearance, and are listed only if `list_groups` is true.
    """
    group_recorder = Splitter(0.5, 0)

    def parts() -> Iterator[Rows]:
        for rows in _checked_parts(storing, schema, segment):
            if list_groups and rows.X.shape[0]:
                group_recorder.is_test(rows.X.shape[0], rows.values["group"])
            yield rows

    sinks = [Sink(lambda name, values: None, storing.dtype) for _ in range(sides)]
    totals = write_parts(
        parts(),
        replace(storing, guessed=False),
        sinks,
        splitter.from_row(start),
        lambda rows: None,
    )
    return totals.extents, list(group_recorder.groups)


def import_segment(
    storing: Storing,
    arrays: list[dict[str, DraftArray]],
    schema: Schema,
    splitter: Splitter,
    segment: Segment,
    spans: list[Span],
) -> tuple[Totals, list[tuple[int, str, Edge]]]:
    """Runs on a worker, and writes the chunks that lie entirely within one segment.

    Returns the segment's totals, and the values that fall in chunks shared with neighbouring segments, as
    (store index, array name, values). The driver assembles and writes those chunks.
    """
    placers = [
        {name: Placer(array, _length(name, before), _length(name, after)) for name, array in side.items()}
        for side, (before, after) in zip(arrays, spans, strict=True)
    ]
    sinks = [
        Sink(partial(_place, side), storing.dtype, before if before.rows else None)
        for side, (before, _) in zip(placers, spans, strict=True)
    ]
    splitter = splitter.from_row(sum(before.rows for before, _ in spans))
    totals = write_parts(
        _checked_parts(storing, schema, segment), storing, sinks, splitter, lambda rows: None
    )
    return totals, [
        (side, name, edge)
        for side, own in enumerate(placers)
        for name, placer in own.items()
        for edge in placer.edges()
    ]


def _place(placers: dict[str, Placer], name: str, values: Any) -> None:
    placers[name].append(values)
