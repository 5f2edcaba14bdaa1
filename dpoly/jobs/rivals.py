"""The model without curves, which a fit with them is held against. It is fitted in this process, on a sample."""

from dpoly.geco import loop
from dpoly.geco.plan import FIRST_SAMPLE_ROWS, RIVAL_MARGIN, RIVAL_SAMPLE_MARGIN
from dpoly.geco.state import State
from dpoly.jobs.holdout import trial_loss
from dpoly.jobs.load import Loaded, Loading
from dpoly.jobs.log import Log
from dpoly.jobs.prepare import Prepared
from dpoly.monitor.record import Record


def straighter_fit(data: Loaded, state: State, records: list[Record]) -> Prepared | None:
    """The same fit without its curves, if that validates better than `state`, which the search with curves chose.

    Where the user asked for curves, they become straight lines instead. `records` are those of the search.
    """
    prepared, found, curves = data.prepared, state.chosen.validation, data.prepared.coding.encoding.curves
    knots = [len(each.knots) for each in curves.inputs if each.knots is not None] if curves else []
    if found is None or curves is None or data.settings.curves is True and max(knots, default=0) <= 2:
        return None
    plain = prepared.with_encoding(prepared.encoded.without_curves())
    rival = plain.on_sample()
    is_whole = rival.source.rows == prepared.source.rows
    # Scores on a sample are of other rows, so they must differ by more.
    bar = trial_loss(found) * (1 - (RIVAL_MARGIN if is_whole else RIVAL_SAMPLE_MARGIN))
    additive = min(
        (r.relative_loss for r in records if r.relative_loss is not None and not r.neurons), default=1.0
    )
    with Loading(Log([]), data.problem.deadline) as loading:
        own, best = loading.load(rival, may_refit=False), 1.0
        for reached in loop.run(own.problem, own.plan, own.settings):
            if reached.phase != "search" or reached.chosen.validation is None:
                break
            best, following = trial_loss(reached.chosen.validation), own.plan.stages[reached.stage]
            # On many rows, curves that gain over the linear model lose nothing beside units either.
            bends = data.shape.rows > FIRST_SAMPLE_ROWS and additive < best * (1 - RIVAL_MARGIN)
            if following.phase != "search" or following.degree > 1 and bends:
                break
    if best >= bar:
        return None
    keeps_curves = data.settings.curves is True or any(
        getattr(c, "numbered", False) for c in plain.source.schema.columns or ()
    )
    return prepared.with_encoding(prepared.encoded.with_curves(2)) if keeps_curves else plain
