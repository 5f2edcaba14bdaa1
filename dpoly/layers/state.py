"""The immutable state of the training of product layers. A `LayerState` has all that is needed to resume it."""

from dataclasses import dataclass, replace
from typing import Any

from dpoly.layers.guide import Guide
from dpoly.layers.mixing import Mix
from dpoly.layers.plan import Recipe
from dpoly.models.network import Array


@dataclass(frozen=True)
class Descent:
    """The optimiser's state for one stack, after `steps` steps.

    `vectors` has four rows: the weights, their running average, and Adam's first and second moments.
    `scatter` is the running mean of G Gᵀ for each product layer's gradient G, and `axes` has its
    eigenvectors. Both have the shape (layers, width, width). Adam's moments for the product layers are
    expressed in those eigenvectors. `drift` is the change of the weights in the last round, kept only if the
    driver applies momentum between rounds.
    """

    vectors: Array
    scatter: Array
    axes: Array
    steps: int = 0
    drift: Array | None = None

    @property
    def average(self) -> Array:
        return self.vectors[1]


@dataclass(frozen=True)
class Member:
    """The training state of one stack. `recipe` and `fold` index the plan's recipes and validation splits.

    - latest: the optimiser's state after the search's last round, or None once the search is over.
    - best, score: the state with the lowest validation score, and that score divided by a constant
      prediction's. The score is None until a finite one is seen.
    - misses: the number of consecutive rounds without progress.
    - slowings: the number of times that the learning rate has been lowered.
    - refit: the state of the training that continues from `best` on all rows, once that has begun.
    """

    recipe: int
    fold: int
    latest: Descent | None
    best: Descent
    score: float | None = None
    misses: int = 0
    slowings: int = 0
    refit: Descent | None = None


@dataclass(frozen=True)
class Score:
    """A stack's results on the validation rows.

    `loss` is the mean loss, `relative` is the validation metric divided by that of a constant prediction, and
    `error` is the misclassification rate, or None in a regression.
    """

    loss: float
    relative: float
    error: float | None


@dataclass(frozen=True)
class LayerState:
    """The state of the training of all stacks, after `rounds` rounds of steps.

    - recipes: the plan's recipes, kept here so that a checkpoint still works if the planned recipes change.
    - guides: one `Guide` for each recipe.
    - noise: the target's noise variance divided by the loss's curvature, and increased if the row weights are
      uneven. It scales the ridge penalties.
    - members: one `Member` for each search that has begun.
    - mix: the mixing weights, which are set once all searches are over.
    - score: the validation results of the last round, or None if that round was not validated.
    - done: the fraction of the work that is done.
    - stretch: the multiple of its recipe's steps that an annealed stack plans to take.
    - hurried: whether the time limit leaves an annealed stack fewer steps than it planned.
    """

    recipes: tuple[Recipe, ...]
    guides: tuple[Guide, ...]
    noise: float
    members: tuple[Member, ...] = ()
    mix: Mix | None = None
    rounds: int = 0
    score: Score | None = None
    done: float = 0.0
    stretch: int = 1
    hurried: bool = False

    def member(self, recipe: int, fold: int) -> Member | None:
        return next((each for each in self.members if (each.recipe, each.fold) == (recipe, fold)), None)

    def after_round(self, member: Member, score: Score | None, done: float) -> "LayerState":
        """The state after one more round. `member` replaces the one with its recipe and fold, or is added."""
        members = {(each.recipe, each.fold): each for each in (*self.members, member)}
        return replace(self, members=tuple(members.values()), rounds=self.rounds + 1, score=score, done=done)

    def reopened(self) -> "LayerState":
        """The state from which to resume an annealed search that a time limit cut short.

        The mix and the refit are discarded. If the search had got halfway through its planned steps, those
        are doubled, so that it resumes at the steady learning rate.
        """
        members = tuple(replace(each, latest=each.latest or each.best, refit=None) for each in self.members)
        stretch = self.stretch * (
            1 if 2 * members[0].best.steps < self.stretch * self.recipes[0].steps else 2
        )
        return replace(self, members=members, mix=None, done=0.0, stretch=stretch)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "LayerState":
        def member(fields: dict[str, Any]) -> Member:
            names = ("latest", "best", "refit")
            descents: dict[str, Any] = {name: fields[name] and Descent(**fields[name]) for name in names}
            return Member(**fields | descents)

        parsed: dict[str, Any] = {
            "recipes": tuple(Recipe(**each) for each in data["recipes"]),
            "guides": tuple(Guide(**each) for each in data["guides"]),
            "members": tuple(map(member, data["members"])),
            "mix": data["mix"] and Mix(**data["mix"]),
            "score": None,
        }
        return cls(**data | parsed)
