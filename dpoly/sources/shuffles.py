"""Keeps the rows of several dask collections, such as X and y, aligned with each other.

Without a distributed client, dask shuffles through files on disk, for example in a merge or a sort. A
partition's rows then come in the order in which threads happened to write them, which differs each time the
shuffle runs.
"""

from typing import Any

import dask

from dpoly.errors import DpolyError

_WRITES = "shuffle-partition"  # dask gives this name to the tasks that write to a shuffle's files.


def in_one_order(values: list[Any]) -> list[Any]:
    """Return `values` with each dask collection replaced by an equivalent whose row order is reproducible.

    Other values, which may be None, are returned unchanged.
    """
    lazy = {i: each for i, each in enumerate(values) if dask.is_dask_collection(each)}
    shuffled = {i: each for i, each in lazy.items() if _is_shuffled(each)}
    if len(shuffled) == 1 and sum(each is not None for each in values) > 1:
        raise DpolyError(
            "One input comes from a dask shuffle, as in a merge, whose rows have no fixed order, and the others "
            "do not. Take them all from one dask frame, so that their rows stay paired."
        )
    if all(hasattr(each, "divisions") for each in lazy.values()) and (shuffled or len(lazy) > 1):
        # Dask frames that are computed together share one run of the shuffle, and of any other step with an
        # unpredictable row order. So their rows stay aligned.
        fixed = dict(zip(lazy, dask.persist(*lazy.values()), strict=True))
    else:
        fixed = {i: _with_ordered_writes(each) for i, each in shuffled.items()}
    return list((dict(enumerate(values)) | fixed).values())


def _is_shuffled(collection: Any) -> bool:
    return any(map(_is_write, _optimized(collection).__dask_graph__()))


def _optimized(collection: Any) -> Any:
    return collection.optimize() if hasattr(collection, "divisions") else collection


def _is_write(key: Any) -> bool:
    return isinstance(key, tuple) and key[0].startswith(_WRITES)


def _with_ordered_writes(collection: Any) -> Any:
    """Return the collection with its shuffle changed to write the partitions one after another, in order.

    A dask array made from a frame has its own copy of the frame's shuffle. With the writes in a fixed order,
    all copies give the same row order.
    """
    collection = _optimized(collection)
    graph = dict(collection.__dask_graph__())
    for name, number in filter(_is_write, list(graph)):
        if (name, number - 1) in graph:
            graph[name, number] = (_last, (name, number - 1), graph[name, number])
    if not hasattr(collection, "divisions"):
        from dask.array.utils import meta_from_array

        return type(collection)(graph, collection.name, collection.chunks, meta=meta_from_array(collection))
    from dask.dataframe import from_graph
    from dask.dataframe.utils import make_meta

    return from_graph(
        graph, make_meta(collection), collection.divisions, collection.__dask_keys__(), "in-turn"
    )


def _last(*results: Any) -> Any:
    """Return the last argument. As a dask task, this makes the task depend on the earlier arguments too."""
    return results[-1]
