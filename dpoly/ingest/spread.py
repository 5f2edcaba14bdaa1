"""Importing on a cluster. Each task reads a segment of the input, and writes its rows at their place in the store.

So the size of every segment must be known first. Parquet's footers tell it for dense features. Otherwise a pass
over the input measures it. The store is the same as one process would write, and a lost task is simply run again.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dpoly.engine.protocol import Backend
from dpoly.engine.share import count_progress
from dpoly.ingest.holdout import Dealer
from dpoly.ingest.sinks import Extent, Sink, Storing, Totals, pour
from dpoly.models.schema import Schema
from dpoly.readers.stream import Rows, Section
from dpoly.sources.timeline import Clock, Timeline
from dpoly.store.drafts import Draft
from dpoly.store.placing import DraftArray, Edge, Joiner, Placer

Segment = list[Section]
Span = tuple[Extent, Extent]  # What precedes a segment in one store, and that with the segment itself.


def pour_on_cluster(
    cluster: Backend,
    segments: list[Segment],
    schema: Schema,
    example: Rows,
    storing: Storing,
    drafts: Sequence[Draft],
    dealer: Dealer,
    progress: Callable[[int], None],
) -> Totals:
    """`example` is some rows, which show the arrays' types."""
    samples: dict[str, Any] = {}
    Sink(samples.__setitem__, storing.dtype).add(example, slice(None))
    shared = cluster.share(schema)
    extents = _extents(cluster, segments, shared, storing, dealer, len(drafts), samples)
    ends = list(
        itertools.accumulate(
            extents, lambda a, b: [x + y for x, y in zip(a, b, strict=True)], initial=[Extent()] * len(drafts)
        )
    )
    arrays = [_created(draft, samples, extent) for draft, extent in zip(drafts, ends[-1], strict=True)]
    joiners = [{name: Joiner(array) for name, array in side.items()} for side in arrays]
    dealt, totals = cluster.share(dealer), Totals([Extent()] * len(drafts))
    inputs = (
        (shared, dealt, segment, list(zip(*span, strict=True)))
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
    dealer: Dealer,
    sides: int,
    samples: dict[str, Any],
) -> list[list[Extent]]:
    """For each segment, its size in each store. The dealer meets all groups on the way."""
    sparse, grouped = "X/data" in samples, sides > 1 and "group" in samples
    counts = [[section.rows for section in segment] for segment in segments]

    def measured(sides: int, starts: Sequence[int]) -> Iterator[tuple[list[Extent], list[Any]]]:
        shared = cluster.share(dealer)
        inputs = ((schema, shared, segment, start) for segment, start in zip(segments, starts, strict=False))
        return cluster.map(partial(measure_segment, storing, sides, grouped and sides == 1), inputs)

    if grouped or sparse and sides == 1 or any(None in each for each in counts):
        whole = []
        for extent, groups in measured(1, [0] * len(segments)):
            whole.append(extent)
            dealer.meet(groups)
    else:
        whole = [[Extent(sum(filter(None, each)))] for each in counts]
    if sides == 1:
        return whole
    starts = list(itertools.accumulate((extent.rows for (extent,) in whole), initial=0))
    if grouped or sparse or dealer.reads_values:
        return [extents for extents, _ in measured(sides, starts)]
    held = (dealer.from_row(start).is_test(stop - start, None) for start, stop in itertools.pairwise(starts))
    return [[Extent(int((~test).sum())), Extent(int(test.sum()))] for test in held]


def _created(draft: Draft, samples: dict[str, Any], extent: Extent) -> dict[str, DraftArray]:
    arrays = {}
    for name, sample in samples.items():
        array = draft.array(name, (_length(name, extent), *sample.shape[1:]), sample.dtype, sample=sample)
        arrays[name] = DraftArray(draft.url, name, array.metadata)
    return arrays


def _length(name: str, extent: Extent) -> int:
    """The index pointer has one more value than there are rows, which the first of them brings."""
    if name == "X/indptr":
        return extent.rows + bool(extent.rows)
    return extent.stored if name.startswith("X/") else extent.rows


def _checked_parts(storing: Storing, schema: Schema, segment: Segment) -> Iterator[Rows]:
    for part in (part for section in segment for part in section.parts(schema)):
        yield storing.checked(schema, part)
        count_progress()


def segment_timeline(storing: Storing, clock: Clock, schema: Schema, segment: Segment) -> list[Timeline]:
    """That of the segment's rows, or none if it has no rows."""
    parts = (rows for rows in _checked_parts(storing, schema, segment) if rows.X.shape[0])
    each = (Timeline.of(clock(rows.X), rows.values.get("group")) for rows in parts)
    return list(deque(itertools.accumulate(each), maxlen=1))


def measure_segment(
    storing: Storing,
    sides: int,
    list_groups: bool,
    schema: Schema,
    dealer: Dealer,
    segment: Segment,
    start: int,
) -> tuple[list[Extent], list[Any]]:
    """The segment's size in each store, and if asked its groups in the order in which they first appear."""
    usher = Dealer(0.5, 0)

    def parts() -> Iterator[Rows]:
        for rows in _checked_parts(storing, schema, segment):
            if list_groups and rows.X.shape[0]:
                usher.is_test(rows.X.shape[0], rows.values["group"])
            yield rows

    sinks = [Sink(lambda name, values: None, storing.dtype) for _ in range(sides)]
    totals = pour(
        parts(),
        replace(storing, guessed=False),
        sinks,
        dealer.from_row(start),
        lambda rows: None,
    )
    return totals.extents, list(usher.groups)


def import_segment(
    storing: Storing,
    arrays: list[dict[str, DraftArray]],
    schema: Schema,
    dealer: Dealer,
    segment: Segment,
    spans: list[Span],
) -> tuple[Totals, list[tuple[int, str, Edge]]]:
    """The segment's totals, and its rows that share a chunk with other segments, by store and array."""
    placers = [
        {name: Placer(array, _length(name, before), _length(name, after)) for name, array in side.items()}
        for side, (before, after) in zip(arrays, spans, strict=True)
    ]
    sinks = [
        Sink(partial(_place, side), storing.dtype, before if before.rows else None)
        for side, (before, _) in zip(placers, spans, strict=True)
    ]
    dealer = dealer.from_row(sum(before.rows for before, _ in spans))
    totals = pour(_checked_parts(storing, schema, segment), storing, sinks, dealer, lambda rows: None)
    return totals, [
        (side, name, edge)
        for side, own in enumerate(placers)
        for name, placer in own.items()
        for edge in placer.edges()
    ]


def _place(placers: dict[str, Placer], name: str, values: Any) -> None:
    placers[name].append(values)
