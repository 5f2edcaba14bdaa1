"""The values that the training of layers passes along. A `LayerState` holds all that is needed to go on from it."""

from dataclasses import dataclass, replace
from typing import Any

from dpoly.layers.guide import Guide
from dpoly.layers.mixing import Mix
from dpoly.layers.plan import Recipe
from dpoly.models.network import Array


@dataclass(frozen=True)
class Descent:
    """After `steps` steps. `vectors` has four rows: the weights, their average, and Adam's two moments.

    `scatter` and its eigenvectors `axes` are (L, k, k). The moments of the factors are in those axes. `drift` is the
    weights' move in the last round, where the driver applies momentum to that.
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
    """The stack of one recipe on one validation split, by their places in the plan.

    Its search has reached `latest`, which is None once the search is over. It has had `misses` rounds without
    progress, and has lowered its rate `slowings` times. `best` has the lowest validation `score`, as a share of a
    constant's, which is None before the first finite one. `refit` goes on from `best` on all rows.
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
    """A stack's mean loss on validation rows, its metric over that of a constant, and for classes its error rate."""

    loss: float
    relative: float
    error: float | None


@dataclass(frozen=True)
class LayerState:
    """After `rounds` rounds of steps. There is a guide for each recipe, and a member for each search that has begun.

    The `recipes` are kept so that a checkpoint outlives a change of the plan's.
    `noise` is a target's variance over the loss's curvature, and more where the rows' weights are uneven.
    `mix` is set once all searches are over. `score` is that of the last round, if it was validated, and `done` the
    share of the work that is done. An annealed stack takes `stretch` times its recipe's steps, unless it is `hurried`
    by a time limit.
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
        """The state in which this member has been added, or has taken the place of its earlier self."""
        members = {(each.recipe, each.fold): each for each in (*self.members, member)}
        return replace(self, members=tuple(members.values()), rounds=self.rounds + 1, score=score, done=done)

    def reopened(self) -> "LayerState":
        """The state from which a hurried search goes on, at its steady rate."""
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
