"""The rules that steer a stage: where its next trial starts, which trial is kept, and when the stage ends.

`loop.run` calls a rule's `propose` before each trial and its `judge` afterwards. A rule is an immutable value
that reads no data, and the planner supplies its tuning constants. A penalty's "terms" are the fields
"linear", "squares" and "cubes" of `Penalty`.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

from dpoly.geco.state import Penalty, State, Trial

# A function of a trial and a term ("squares" or "cubes"). It returns the trial's penalty with that term set
# to the strength at which the first such unit would enter the network.
Entry = Callable[[Trial, str], Penalty]


def _gain(before: Trial, latest: Trial) -> float:
    """The fraction by which `latest` improves on the validation score of `before`, or 1 if either has no score."""
    if before.validation is None or latest.validation is None:
        return 1.0
    return latest.validation.lead / before.score if before.score else 0.0


def _with_scaled_penalty(trial: Trial, terms: tuple[str, ...], factor: float) -> Trial:
    """A copy of the trial with the named `terms` of its penalty multiplied by `factor`."""
    moved = {term: getattr(trial.penalty, term) * factor for term in terms}
    return replace(trial, penalty=replace(trial.penalty, **moved))


class Rule(ABC):
    """The policy of one stage. By default each trial continues from the previous one, with the same penalty."""

    def propose(self, state: State, entry: Entry) -> Trial:
        """The penalty of the next trial, and the networks that it starts from."""
        return state.latest if state.trials else state.chosen

    @abstractmethod
    def judge(self, state: State) -> State:
        """Keeps or rejects `state.latest`, and returns the new state, advanced to the next stage if this one
        is over.
        """

    def iterations_left(self, state: State) -> int:
        """The most descent iterations that the next trial may use."""
        return sys.maxsize

    def applies(self, state: State) -> bool:
        """Whether the stage has anything to try from this state. If not, the stage is skipped."""
        return True


@dataclass(frozen=True)
class Once(Rule):
    """Runs a single trial and always keeps it. The penalty's `terms` are first multiplied by `factor`."""

    factor: float = 1.0
    terms: tuple[str, ...] = ()

    def propose(self, state: State, entry: Entry) -> Trial:
        return _with_scaled_penalty(state.chosen, self.terms, self.factor)

    def judge(self, state: State) -> State:
        return replace(state, chosen=state.latest).next_stage()

    def __str__(self) -> str:
        return "one trial"


@dataclass(frozen=True)
class AsPrior(Once):
    """A single trial that carries the penalties for sparse counts from a sample to all rows.

    With `factor`, the `terms` fall as 1 / rows, as a fixed prior on each weight does, and not as 1 / √rows.
    The ridge gets the whole factor. The penalties on units get factor ** (1 - frequency_power), so less of it
    the more that frequent features are penalised.
    """

    def propose(self, state: State, entry: Entry) -> Trial:
        trial = state.chosen
        for term in self.terms:
            trial = _with_scaled_penalty(
                trial, (term,), self.factor ** (1 if term == "linear" else 1 - trial.penalty.frequency_power)
            )
        return trial


@dataclass(frozen=True)
class Walk(Rule):
    """Follows a regularisation path: each trial lowers one penalty, and the trial that validates best is kept.

    term, factor: each trial multiplies the penalty term `term` by `factor`. If the term is still infinite,
        the path starts at the strength where the first unit of that kind enters.
    below, linear_share: the terms in `below` are capped as `term` falls: "squares" at its value, and "linear"
        at `linear_share` times its value.
    margin: a trial is kept only if it improves the validation score by this fraction.
    significance: the first trial with units of the new kind must also gain this many standard errors. The
        walk ends at a trial that is worse by this many standard errors.
    patience: the walk ends after this many consecutive trials that were not kept.
    hasty: for costly trials. Once units have been accepted, the walk ends at the first trial that is not
        kept, or sooner if the trend of the gains predicts such a trial.
    cautious: every trial, and not only the first with units, must gain `significance` standard errors.
    full_step_gain: if set, a step uses √factor unless the previous trial gained more than this fraction.
    until_full: the walk also ends once a kept trial has reached its limit on the number of units.
    """

    term: str
    below: tuple[str, ...]
    factor: float
    linear_share: float
    significance: float
    margin: float
    patience: int
    hasty: bool
    cautious: bool = False
    full_step_gain: float | None = None
    until_full: bool = False

    def propose(self, state: State, entry: Entry) -> Trial:
        start = super().propose(state, entry)
        start = start if self._admits(start) else replace(start, penalty=entry(start, self.term))
        far = self.full_step_gain is None or state.last_gain > self.full_step_gain
        value = getattr(start.penalty, self.term) * (self.factor if far else math.sqrt(self.factor))
        ceilings = {"linear": self.linear_share * value, "squares": value}
        below = {term: min(getattr(start.penalty, term), ceilings[term]) for term in self.below}
        return replace(start, penalty=replace(start.penalty, **below, **{self.term: value}))

    def judge(self, state: State) -> State:
        before, latest = state.chosen, state.latest
        gain = _gain(before, latest)
        if gain > self._least_gain(before, latest):
            next_gain = gain * min(gain / state.last_gain, 1) if state.last_gain else gain
            over = self.hasty and next_gain < self._margin(latest)
            over = over or self.until_full and 0 < latest.room <= latest.network.n_units
            state = replace(state, chosen=latest, misses=0, last_gain=gain if before.validation else 0.0)
        else:
            # While no unit has been accepted and trials are cheap, a rejected trial does not count against
            # `patience` if its gain is clearly the largest so far.
            waiting = not self._admits(before) and not self.hasty
            nearer = waiting and gain > state.last_gain + self._margin(latest)
            best_gain = gain if nearer else state.last_gain * waiting
            state = replace(state, misses=0 if nearer else state.misses + 1, last_gain=best_gain)
            over = state.misses >= self.patience or self.hasty and self._admits(before)
            over = over or self._clearly_worse(before, latest) and latest.share_of(self.term) > 0
        return state.next_stage() if over or self._penalty_is_negligible(before, latest) else state

    def _admits(self, trial: Trial) -> bool:
        """Whether the trial's value of this walk's penalty term is finite, so that such units may be added."""
        return math.isfinite(getattr(trial.penalty, self.term))

    def _margin(self, trial: Trial) -> float:
        """The relative improvement in the score that counts as a gain.

        It is `margin`, scaled down where the model explains less of the score than it leaves unexplained, as
        on noisy data.
        """
        assert trial.validation is not None
        explained = max(trial.validation.constant_score - trial.score, 0)
        return self.margin * explained / max(trial.score, explained, 1e-300)

    def _clearly_worse(self, before: Trial, latest: Trial) -> bool:
        """Whether `latest` validates worse than `before` by more than noise and the margin allow."""
        assert latest.validation is not None
        noise = max(self.significance * latest.validation.standard_error, self.margin * before.score)
        return -latest.validation.lead > noise

    def _least_gain(self, before: Trial, latest: Trial) -> float:
        """The fraction by which `latest` must improve the validation score in order to be kept."""
        assert latest.validation is not None
        validation, score = latest.validation, before.score or 1.0
        # n validation rows cannot resolve error rates below 1 / n, so a classifier must gain at least one
        # row.
        one_mistake = 0.0 if validation.error is None else 1 / validation.rows
        least = max(self._margin(latest), one_mistake / score)
        if self._admits(before) and not self.cautious:
            return least
        evidence = max(self.significance * validation.standard_error, self.margin * validation.constant_score)
        # With heavy-tailed targets a few rows dominate the score, and the standard error is as large as any
        # possible gain. So halving the score always counts as significant.
        return max(least, min(evidence / score, 0.5))

    def _penalty_is_negligible(self, before: Trial, latest: Trial) -> bool:
        """Whether the penalty term has become too small for further trials to test it.

        That is so if its part of the objective is shrinking, and is less than the trial's descent was still
        gaining. Later trials would then improve through their extra iterations alone, and validation would
        wrongly credit the weaker penalty.
        """
        unresolved = self._margin(latest) + latest.progress.rate * latest.progress.iterations
        lost_in_rounding = min(getattr(latest.penalty, self.term), latest.score) < 1e-10
        return lost_in_rounding or latest.share_of(self.term) < min(before.share_of(self.term), unresolved)

    def __str__(self) -> str:
        name = {"linear": "linear_alpha", "squares": "alpha", "cubes": "cube_alpha"}[self.term]
        return f"divide {name} by {1 / self.factor:g}, while validation gains"


@dataclass(frozen=True)
class HoldPenalty(Rule):
    """Tests whether the penalty should stop falling as rows are added, for rows that come in groups.

    One trial multiplies the penalty's `terms` by `factor`, which restores their values on the previous,
    smaller sample. If that improves the validation score by the fraction `margin`, the added rows brought no
    new information, as with near duplicates. The terms are then also multiplied by `rest`, so that they keep
    the same values on all rows.
    """

    terms: tuple[str, ...]
    factor: float
    rest: float
    margin: float

    def propose(self, state: State, entry: Entry) -> Trial:
        return _with_scaled_penalty(state.chosen, self.terms, self.factor)

    def judge(self, state: State) -> State:
        if _gain(state.chosen, state.latest) > self.margin:
            state = replace(state, chosen=_with_scaled_penalty(state.latest, self.terms, self.rest))
        return state.next_stage()

    def __str__(self) -> str:
        return "keep the penalty of the smaller sample, if that validates better"


@dataclass(frozen=True)
class UnlessFull(Rule):
    """Applies `rule`, but skips the stage if the network reached its limit on units on a sample of about
    `rows` rows.
    """

    rule: Rule
    rows: float

    def applies(self, state: State) -> bool:
        trial = state.chosen
        return trial.rows > 1.01 * self.rows or not 0 < trial.room <= trial.network.n_units

    def propose(self, state: State, entry: Entry) -> Trial:
        return self.rule.propose(state, entry)

    def judge(self, state: State) -> State:
        return self.rule.judge(state)

    def __str__(self) -> str:
        return f"{self.rule}, unless the network is full"


@dataclass(frozen=True)
class Widen(Rule):
    """Doubles the limit on the number of units, up to `most`, for as long as the network reaches that limit.

    A trial is kept if it improves the validation score by the fraction `margin`. The first trial that does
    not ends the stage.
    """

    most: int
    margin: float

    def applies(self, state: State) -> bool:
        return self.most > state.chosen.room <= state.chosen.network.n_units

    def propose(self, state: State, entry: Entry) -> Trial:
        return replace(state.chosen, room=min(2 * state.chosen.room, self.most))

    def judge(self, state: State) -> State:
        gained = _gain(state.chosen, state.latest) > self.margin
        return replace(state, chosen=state.latest) if gained else state.next_stage()

    def __str__(self) -> str:
        return f"double the neurons, up to {self.most}, while validation gains"


@dataclass(frozen=True)
class UntilSettled(Rule):
    """Repeats solver steps until no unit is worth adding and descent has converged.

    The stage also ends after `max_iter` descent iterations in total. If `max_iter` is None, each step has its
    own limit, and the stop reason tells whether the last step's descent converged.
    """

    max_iter: int | None

    def judge(self, state: State) -> State:
        state = replace(state, chosen=state.latest)
        reason = self.stop_reason(state)
        return replace(state, stop_reason=reason).next_stage() if reason else state

    def stop_reason(self, state: State) -> str | None:
        """The reason for which the stage ends after the latest trial, or None if it goes on."""
        latest = state.latest
        if latest.progress.settled:
            return "max_neurons" if 0 < latest.room <= latest.network.n_units else "converged"
        out_of_iterations = (
            latest.progress.complete if self.max_iter is None else not self.iterations_left(state)
        )
        return "max_iter" if out_of_iterations else None

    def iterations_left(self, state: State) -> int:
        return sys.maxsize if self.max_iter is None else max(self.max_iter - state.iterations, 0)

    def __str__(self) -> str:
        return "until settled"


@dataclass(frozen=True)
class EarlyStopping(UntilSettled):
    """Like `UntilSettled`, but keeps the step that validates best, and also ends `patience` steps after it."""

    patience: int

    def judge(self, state: State) -> State:
        gained = state.trials == 1 or state.latest.score < state.chosen.score
        state = (
            replace(state, chosen=state.latest, misses=0)
            if gained
            else replace(state, misses=state.misses + 1)
        )
        reason = "early_stopping" if state.misses >= self.patience else self.stop_reason(state)
        return replace(state, stop_reason=reason).next_stage() if reason else state

    def __str__(self) -> str:
        return f"until settled, or {self.patience} steps after the best validation score"
