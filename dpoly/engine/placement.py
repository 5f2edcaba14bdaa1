"""Which worker gets each block. The work grows with the workers, and not with the blocks."""

from collections.abc import Mapping, Sequence

Blocks = tuple[range, ...]  # These are the numbers of some blocks of one loader.


def place_blocks(
    count: int, threads: Mapping[str, int], before: Mapping[str, Blocks] | None = None
) -> dict[str, Blocks]:
    """Share `count` blocks out in proportion to the workers' threads, moving as few as possible from `before`.

    Neighbouring blocks start on different workers, so that sorted data loads all alike. Where the shares cannot be
    even, the workers that have most blocks already get one more, and then those that come first in `threads`.
    """
    total = sum(threads.values())
    if not before:
        return _dealt(count, threads)
    held = {name: sum(map(len, before.get(name, ()))) for name in threads}
    quotas = {name: count * each // total for name, each in threads.items()}
    uneven = [name for name in threads if count * threads[name] % total]
    for name in sorted(uneven, key=lambda name: quotas[name] - held[name])[: count - sum(quotas.values())]:
        quotas[name] += 1
    places: dict[str, list[range]] = {}
    spare: list[range] = []
    for name, blocks in before.items():
        own = list(blocks)
        spare += _taken(own, sum(map(len, own)) - quotas.get(name, 0))
        places[name] = own
    return {name: (*places.get(name, ()), *_taken(spare, quotas[name] - held[name])) for name in threads}


def _dealt(count: int, threads: Mapping[str, int]) -> dict[str, Blocks]:
    """Each thread gets every so-manyth block. The first threads of all workers come before the second ones."""
    turns = sorted(
        (thread / n, i, name) for i, (name, n) in enumerate(threads.items()) for thread in range(n)
    )
    places: dict[str, list[range]] = {name: [] for name in threads}
    for first, (*_, name) in enumerate(turns[:count]):
        places[name].append(range(first, count, len(turns)))
    return {name: tuple(blocks) for name, blocks in places.items()}


def _taken(blocks: list[range], count: int) -> Sequence[range]:
    """Remove the last `count` blocks from the list, and return them."""
    taken = []
    while count > 0:
        last = blocks.pop()
        taken.append(last[-count:])
        if len(last) > count:
            blocks.append(last[:-count])
        count -= len(last)
    return taken
