"""The rules of a stage: where its next trial starts, which trial is kept, and when the stage ends.

A rule is a value that the plan fills in. It touches no data, and has no threshold of its own.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

from dpoly.geco.state import Penalty, State, Trial

# For "squares" or "cubes", a trial's penalty with that term where the first such unit would enter its network.
Entry = Callable[[Trial, str], Penalty]


def _gain(before: Trial, latest: Trial) -> float:
    """The share of the validation score that the latest trial gains."""
    if before.validation is None or latest.validation is None:
        return 1.0
    return latest.validation.lead / before.score if before.score else 0.0


def _raised(trial: Trial, terms: tuple[str, ...], factor: float) -> Trial:
    moved = {term: getattr(trial.penalty, term) * factor for term in terms}
    return replace(trial, penalty=replace(trial.penalty, **moved))


class Rule(ABC):
    def propose(self, state: State, entry: Entry) -> Trial:
        """The penalty of the next trial, and the networks that it starts from."""
        return state.latest if state.trials else state.chosen

    @abstractmethod
    def judge(self, state: State) -> State:
        """The state once its `latest` trial has been kept or rejected, in the next stage if this one is over."""

    def iterations_left(self, state: State) -> int:
        return sys.maxsize

    def applies(self, state: State) -> bool:
        """Whether the stage has anything to try from this state. If not, it is passed over."""
        return True


@dataclass(frozen=True)
class Once(Rule):
    """One trial, which is kept. It first multiplies the penalty's `terms` by `factor`."""

    factor: float = 1.0
    terms: tuple[str, ...] = ()

    def propose(self, state: State, entry: Entry) -> Trial:
        return _raised(state.chosen, self.terms, self.factor)

    def judge(self, state: State) -> State:
        return replace(state, chosen=state.latest).next_stage()

    def __str__(self) -> str:
        return "one trial"


@dataclass(frozen=True)
class AsPrior(Once):
    """The same for counts, where `factor` makes the `terms` fall as one over the rows, as a prior on each weight does.

    The more that frequent features cost in a unit, the less of the factor applies to the units' penalty.
    """

    def propose(self, state: State, entry: Entry) -> Trial:
        trial = state.chosen
        for term in self.terms:
            trial = _raised(
                trial, (term,), self.factor ** (1 if term == "linear" else 1 - trial.penalty.frequency_power)
            )
        return trial


@dataclass(frozen=True)
class Walk(Rule):
    """Multiply one `term` of the penalty by `factor` in each trial, and keep the trial that validates best.

    The terms `below` it are kept no higher than it, and the ridge no higher than `linear_share` of it. A trial
    is kept if it gains the share `margin` of the score. A term that admits no unit yet starts where its first
    unit enters, and its first trial to be kept must also gain `significance` standard errors. With `cautious`,
    so must every trial.

    The walk ends after `patience` trials in a row were not kept, or at one that loses `significance` standard
    errors. With `hasty`, trials are costly: once units are admitted, it ends at the first trial that is not kept,
    or sooner if the trend of the gains predicts one. With `full_step_gain`, it takes half steps unless the last trial
    gained more than that share. With `until_full`, it also ends once a trial that is kept has filled its room.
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
            # Before any unit is admitted, a cheap trial that comes nearer to a significant gain is no miss.
            waiting = not self._admits(before) and not self.hasty
            nearer = waiting and gain > state.last_gain + self._margin(latest)
            best_gain = gain if nearer else state.last_gain * waiting
            state = replace(state, misses=0 if nearer else state.misses + 1, last_gain=best_gain)
            over = state.misses >= self.patience or self.hasty and self._admits(before)
            over = over or self._clearly_worse(before, latest) and latest.share_of(self.term) > 0
        return state.next_stage() if over or self._no_longer_matters(before, latest) else state

    def _admits(self, trial: Trial) -> bool:
        return math.isfinite(getattr(trial.penalty, self.term))

    def _margin(self, trial: Trial) -> float:
        """Where noise makes up most of the score, the margin is a share of the part that the model explains."""
        assert trial.validation is not None
        explained = max(trial.validation.constant_score - trial.score, 0)
        return self.margin * explained / max(trial.score, explained, 1e-300)

    def _clearly_worse(self, before: Trial, latest: Trial) -> bool:
        assert latest.validation is not None
        noise = max(self.significance * latest.validation.standard_error, self.margin * before.score)
        return -latest.validation.lead > noise

    def _least_gain(self, before: Trial, latest: Trial) -> float:
        """The share of the score that a trial must gain to be kept."""
        assert latest.validation is not None
        validation, score = latest.validation, before.score or 1.0
        # Mistakes that are rarer than one in n may not show among n rows, so a gain below one is no evidence.
        one_mistake = 0.0 if validation.error is None else 1 / validation.rows
        least = max(self._margin(latest), one_mistake / score)
        if self._admits(before) and not self.cautious:
            return least
        evidence = max(self.significance * validation.standard_error, self.margin * validation.constant_score)
        # With heavy tails a few rows make up the score, and the error is as large as any gain. So halving counts.
        return max(least, min(evidence / score, 0.5))

    def _no_longer_matters(self, before: Trial, latest: Trial) -> bool:
        """Whether the term has shrunk to less of the objective than the trial's descent was still gaining.

        Later trials would then gain from their iterations alone, and validate a penalty that they never felt.
        """
        unresolved = self._margin(latest) + latest.progress.rate * latest.progress.iterations
        lost_in_rounding = min(getattr(latest.penalty, self.term), latest.score) < 1e-10
        return lost_in_rounding or latest.share_of(self.term) < min(before.share_of(self.term), unresolved)

    def __str__(self) -> str:
        name = {"linear": "linear_alpha", "squares": "alpha", "cubes": "cube_alpha"}[self.term]
        return f"divide {name} by {1 / self.factor:g}, while validation gains"


@dataclass(frozen=True)
class HoldPenalty(Rule):
    """One trial whose penalty's `terms` are `factor` times as high, as they were on the last, smaller sample.

    If it gains the share `margin` of the score, the further rows have told nothing new, as near copies do not. The
    terms are then multiplied by `rest` too, so that they do not fall on all rows either.
    """

    terms: tuple[str, ...]
    factor: float
    rest: float
    margin: float

    def propose(self, state: State, entry: Entry) -> Trial:
        return _raised(state.chosen, self.terms, self.factor)

    def judge(self, state: State) -> State:
        if _gain(state.chosen, state.latest) > self.margin:
            state = replace(state, chosen=_raised(state.latest, self.terms, self.rest))
        return state.next_stage()

    def __str__(self) -> str:
        return "keep the penalty of the smaller sample, if that validates better"


@dataclass(frozen=True)
class UnlessFull(Rule):
    """Another rule, which is passed over if the network has filled its room on a sample of about `rows` rows."""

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
    """While the network is full, give it twice the room, up to `most` units.

    A trial is kept if it gains the share `margin` of the score, and the first that does not ends the stage.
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
    """Steps until no unit is worth adding and descent has converged, or until `max_iter` iterations in all.

    Where `max_iter` is None, each step has its own limit, and the last step's descent gives the stop reason.
    """

    max_iter: int | None

    def judge(self, state: State) -> State:
        state = replace(state, chosen=state.latest)
        reason = self.stop_reason(state)
        return replace(state, stop_reason=reason).next_stage() if reason else state

    def stop_reason(self, state: State) -> str | None:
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
    """The same, but it keeps the step that validates best, and also ends `patience` steps after that one."""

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
