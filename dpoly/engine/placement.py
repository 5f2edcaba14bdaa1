"""Decides which worker gets each block.

Sets of blocks are stored as ranges, so the cost grows with the number of workers and not with that of blocks.
"""

from collections.abc import Mapping, Sequence

# A set of one loader's blocks is stored as ranges of block numbers.
Blocks = tuple[range, ...]


def place_blocks(
    count: int, threads: Mapping[str, int], before: Mapping[str, Blocks] | None = None
) -> dict[str, Blocks]:
    """Divide `count` blocks among the workers in proportion to their `threads`.

    As few blocks as possible move from the previous placement `before`. In a first placement, neighbouring
    blocks go to different workers, so that sorted data loads all workers equally. Blocks that remain after
    rounding down go first to the workers that already hold most beyond their quota, and then to those that
    come first in `threads`.
    """
    total = sum(threads.values())
    if not before:
        return _round_robin(count, threads)
    held = {name: sum(map(len, before.get(name, ()))) for name in threads}
    quotas = {name: count * each // total for name, each in threads.items()}
    uneven = [name for name in threads if count * threads[name] % total]
    for name in sorted(uneven, key=lambda name: quotas[name] - held[name])[: count - sum(quotas.values())]:
        quotas[name] += 1
    places: dict[str, list[range]] = {}
    spare: list[range] = []
    for name, blocks in before.items():
        own = list(blocks)
        spare += _pop_blocks(own, sum(map(len, own)) - quotas.get(name, 0))
        places[name] = own
    return {name: (*places.get(name, ()), *_pop_blocks(spare, quotas[name] - held[name])) for name in threads}


def _round_robin(count: int, threads: Mapping[str, int]) -> dict[str, Blocks]:
    """Assign the blocks to the threads in round-robin order, with the threads of different workers interleaved."""
    turns = sorted(
        (thread / n, i, name) for i, (name, n) in enumerate(threads.items()) for thread in range(n)
    )
    places: dict[str, list[range]] = {name: [] for name in threads}
    for first, (*_, name) in enumerate(turns[:count]):
        places[name].append(range(first, count, len(turns)))
    return {name: tuple(blocks) for name, blocks in places.items()}


def _pop_blocks(blocks: list[range], count: int) -> Sequence[range]:
    """Remove the last `count` blocks from the list, and return them."""
    taken = []
    while count > 0:
        last = blocks.pop()
        taken.append(last[-count:])
        if len(last) > count:
            blocks.append(last[:-count])
        count -= len(last)
    return taken
