"""What a user can ask of a fit. A new option is one field of `Settings`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dpoly.errors import DpolyError
from dpoly.losses import LOSSES, default_loss
from dpoly.options import (
    ColumnName,
    Edges,
    Groups,
    LabelWeights,
    Name,
    Number,
    OneOf,
    Options,
    Shares,
    Signs,
    option,
    seed_option,
)

MAX_NEURONS = 2000
MAX_LAYERS = 8  # An exact explanation takes twice as long with each further layer.
MAX_SHARES = 64
FIRST_NEURONS = 40  # Under "auto" a network has room for this many units, until validation asks for more.
_PENALTY = Number(0, 1e12, words=("auto",))
_SWITCH = OneOf(True, False)


@dataclass(frozen=True)
class Solver:
    """`revises` tells whether later steps can move or drop the units that earlier steps chose."""

    module: str
    revises: bool

    @property
    def step(self) -> Callable[..., Any]:
        """Imported on first use, so that the command line can list the solvers without loading NumPy."""
        return importlib.import_module(self.module).step


SOLVERS = {
    "refined": Solver("dpoly.geco.solvers.refined", revises=True),
    "corrective": Solver("dpoly.geco.solvers.corrective", revises=False),
    "greedy": Solver("dpoly.geco.solvers.greedy", revises=False),
}


@dataclass(frozen=True)
class Settings(Options):
    """`task` and `loss` are chosen from the data where they are None."""

    n_neurons: int | str = option(
        "auto",
        Number(0, MAX_NEURONS, whole=True, words=("auto",)),
        "The most hidden units; auto doubles them from 40 while validation gains, except on many rows with "
        "layers or counts. The penalty may leave fewer, and 0 gives a linear model.",
        flag="--neurons",
    )
    depth: int | str = option(
        "auto",
        Number(2, 3, whole=True, words=("auto",)),
        "2 has squares of linear functions, and 3 also has products of three; auto is 2.",
    )
    curves: bool | str = option(
        "auto",
        OneOf("auto", True, False),
        "Pass each number through a learned curve, with a gap as a value of its own. Under auto, validation decides "
        "for a table, unless depth, solver or alpha is given.",
    )
    layers: int | str = option(
        "auto",
        Number(0, MAX_LAYERS, whole=True, words=("auto",)),
        "Product layers beside GECO's network, which let many columns act together; 0 gives that network alone. Under "
        "auto, four are kept if validation gains, unless the neurons, depth, solver or alpha are given.",
    )
    impute: bool = option(
        False, _SWITCH, "Fill a missing number with its column's mean, even where there are curves."
    )
    time: str | int | None = option(
        None,
        ColumnName(),
        "A column of dates or numbers that orders the rows. The fit then validates on the latest fifth of them, and "
        "not on a random one.",
    )
    monotonic_cst: Any = option(
        None,
        Signs(),
        "1 for each column with which the prediction may only rise, and -1 for each with which it may only fall. Such "
        "a column is in no pair.",
        flag="",
    )
    interaction_cst: Any = option(
        None,
        Groups(),
        "The only pairs of columns that may act together. An empty list gives an additive model.",
        flag="",
    )
    bands: Any = option(
        None,
        Edges(),
        "For some columns, the edges of a step curve. An edge belongs to the band above it.",
        flag="",
    )
    offset: str | int | None = option(
        None,
        ColumnName(),
        "A column that holds a known part of the raw prediction, such as the logarithm of an exposure.",
        tasks=(),
    )
    task: str | None = option(
        None,
        OneOf(None, *LOSSES),
        "By default, text or up to 20 different whole numbers that are no counts are classes. "
        "multilabel takes targets of 0 and 1.",
        tasks=(),
    )
    loss: str | None = option(
        None,
        Name(),
        " ".join(f"For {task}: {', '.join(names)}." for task, names in LOSSES.items())
        + " The first is the default.",
        defaults={task: default_loss(task) for task in LOSSES},
    )
    huber_delta: float = option(
        0.25,
        Number(1e-9, 1e9),
        "Where the Huber loss turns linear, in standard deviations of y.",
        tasks=("regress",),
    )
    tweedie_power: float = option(
        1.5,
        Number(1, 2),
        "How the Tweedie loss's variance grows with the mean: 1 is Poisson, and 2 is Gamma.",
        tasks=("regress",),
    )
    quantile: Any = option(
        None,
        Shares(),
        "The quantile that the quantile loss predicts, by default the median. Several give an output each, and "
        "never cross.",
        tasks=("regress",),
    )
    class_weight: Any = option(
        None,
        LabelWeights(),
        "Weigh all classes equally, or give a weight for each label.",
        tasks=("classify",),
    )
    alpha: float | str = option(
        "auto", _PENALTY, "The penalty on the units, in whitened coordinates; auto chooses it by validation."
    )
    linear_alpha: float | str = option(
        "auto",
        _PENALTY,
        "The ridge on the linear weights; auto is chosen with alpha, or is half of a given alpha.",
    )
    cube_alpha: float | str = option(
        "auto",
        _PENALTY,
        "The penalty on the cubes of depth 3; auto is chosen after alpha, or equals a given alpha.",
    )
    frequency_power: float | str = option(
        "auto",
        Number(0, 1, words=("auto",)),
        "For many categories or other sparse counts, the power of a feature's frequency in its penalty; auto is chosen "
        "with alpha among 0, 0.5 and 1, or is 0.5 beside a given alpha.",
    )
    solver: str = option(
        "auto",
        OneOf("auto", *SOLVERS),
        "What follows each greedy step: descent on all weights, a refit of the matrix over the neurons' span "
        "(one output, depth 2), or a refit of the output weights; auto is refined.",
    )
    whiten: bool = option(
        True, _SWITCH, "Without whitening, and with alpha 0, greedy and corrective run as published."
    )
    block_size: int | str = option(
        "auto",
        Number(1, MAX_NEURONS, whole=True, words=("auto",)),
        "The most units that a step adds; auto is many for the refined solver, and 1 for the others.",
    )
    eigensolver: str = option(
        "auto",
        OneOf("auto", "krylov", "power"),
        "For one output; auto is block Krylov iteration, or the dense matrix where that is cheaper.",
    )
    tensor_step: str = option(
        "alternating",
        OneOf("alternating", "paper"),
        "How depth 3 finds cubes: by alternating power iteration, or by the paper's Figure 1.",
    )
    tau: float = option(
        0.1, Number(1e-6, 1 - 1e-6), "The eigenvalue error that the paper's tensor step allows."
    )
    delta: float = option(
        0.1, Number(1e-12, 1 - 1e-6), "The chance that the paper's tensor step misses its bound."
    )
    tol: float | str = option(
        "auto",
        Number(0, 1, words=("auto",)),
        "Descent stops when iterations gain less than this share of the objective.",
    )
    max_iter: int = option(
        1000,
        Number(1, whole=True),
        "The most iterations on all rows; for greedy and corrective, in each refit.",
    )
    max_seconds: float | None = option(
        None,
        Number(1e-3, words=(None,)),
        "End after this long, reading the data included, with the best model so far.",
    )
    shares: int | str = option(
        "auto",
        Number(1, MAX_SHARES, whole=True, words=("auto",)),
        "How many parts of the rows take stochastic steps side by side, on many rows and in product layers; auto "
        "follows the rows and the threads. The same number and seed give the same model on any cluster.",
    )
    early_stopping: bool = option(
        False, _SWITCH, "Keep the step that scores best on the validation data, or on a fifth of the rows."
    )
    certify: bool | str = option(
        "auto",
        OneOf("auto", True, False),
        "Compute the duality gap; auto does so where one exists and is cheap.",
    )
    dtype: str = option(
        "auto",
        OneOf("auto", "int8", "float32", "float64"),
        "The precision of the blocks; auto is float64 up to four million values, or 6,000 rows of curves or "
        "counts, and int8 for large dense data where rounding is harmless.",
    )
    device: str = option("cpu", OneOf("cpu", "cuda"), "Where the blocks are kept; cuda needs CuPy.")
    seed: int = seed_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.huber_delta != Settings.huber_delta and self.loss != "huber":
            raise DpolyError("huber_delta belongs to the Huber loss. Set loss to 'huber'.")
        if self.tweedie_power != Settings.tweedie_power and self.loss != "tweedie":
            raise DpolyError("tweedie_power belongs to the Tweedie loss. Set loss to 'tweedie'.")
        if self.quantile is not None and self.loss not in (None, "quantile"):
            raise DpolyError("quantile belongs to the quantile loss. Set loss to 'quantile'.")
        if self.curves is True and not self.whiten:
            raise DpolyError(
                "Whitening is what keeps curves smooth, so they cannot do without it. Leave it on."
            )
        if self.layers not in ("auto", 0) and self.device == "cuda":
            raise DpolyError(
                "Product layers train on processors only. Set layers to 0, or set device to 'cpu'."
            )
        if self.layers not in ("auto", 0) and self.certify is True:
            raise DpolyError(
                "A model with product layers has no duality gap. Leave certify out, or set layers to 0."
            )
        if self.solver == "corrective" and self.depth == 3:
            raise DpolyError(
                "The corrective solver refits a matrix, so it has depth 2 only. Use refined or greedy."
            )
        if self.cube_alpha != "auto" and self.degree == 2:
            raise DpolyError("cube_alpha is the penalty on cubes, which only depth 3 has. Set depth to 3.")
        if self.tensor_step == "paper" and self.degree == 2:
            raise DpolyError("tensor_step chooses cubes, which only depth 3 has. Set depth to 3.")
        if self.tensor_step != "paper" and (self.tau, self.delta) != (Settings.tau, Settings.delta):
            raise DpolyError("tau and delta belong to the paper's tensor step. Set tensor_step to 'paper'.")
        if self.dtype == "int8" and self.curves is True:
            raise DpolyError(
                "Curves keep their rows sparse, and int8 is for dense features. Leave dtype out."
            )
        if self.dtype == "int8" and self.certify is True:
            raise DpolyError("Rounded data has no duality gap. Leave certify out, or set dtype to float32.")
        if self.certify is True and (self.method, self.degree) != ("refined", 2):
            raise DpolyError(
                "A duality gap exists only for the refined solver at depth 2. Leave certify out."
            )
        self._check_constraints()

    def _check_constraints(self) -> None:
        if not self.is_constrained:
            return
        restricts = self.restricts_units
        conflicts = {
            f"layers={self.layers}": self.layers not in ("auto", 0),
            "depth=3": self.degree == 3,
            "curves=False": self.curves is False,
            "whiten=False": not self.whiten,
            "dtype='int8'": self.dtype == "int8",
            f"solver={self.solver!r}": restricts and self.method != "refined",
            "certify=True": restricts and self.certify is True,
            f"eigensolver={self.eigensolver!r}": restricts and self.eigensolver != "auto",
        }
        for name in (name for name, is_given in conflicts.items() if is_given):
            raise DpolyError(
                f"Monotone columns, pairs and bands give a model of curves and pairs, and cannot be combined with "
                f"{name}. Leave one of the two out."
            )
        if self.allowed_groups == [] and self.n_neurons not in ("auto", 0):
            raise DpolyError("A model without pairs has no neurons. Leave their number out.")
        if self.allowed_groups and self.n_neurons == 0:
            raise DpolyError("Pairs need neurons, and there are to be none. Leave their number out.")

    @property
    def allowed_groups(self) -> list[Any] | None:
        """The groups of columns that may act together, or None if all columns may."""
        if isinstance(self.interaction_cst, str):
            return [] if self.interaction_cst == "no_interactions" else None
        return None if self.interaction_cst is None else list(self.interaction_cst)

    @property
    def signs(self) -> dict[Any, int]:
        """`monotonic_cst` by the name or the position of each column that it has an entry for."""
        return {column: int(sign) for column, sign in Signs.entries(self.monotonic_cst)}

    @property
    def is_monotone(self) -> bool:
        return any(self.signs.values())

    @property
    def restricts_units(self) -> bool:
        """Whether some columns are monotone, or only some pairs are allowed."""
        return bool(self.allowed_groups) or self.is_monotone

    @property
    def is_constrained(self) -> bool:
        return self.is_monotone or self.interaction_cst is not None or bool(self.bands)

    @property
    def is_exact_table(self) -> bool:
        """Whether the fit is a generalised linear model with a given penalty, whose factors others can reproduce."""
        return self.is_constrained and not self.neurons and {self.alpha, self.linear_alpha} != {"auto"}

    @property
    def shaped_columns(self) -> list[Any]:
        """The columns that are monotone or banded. Each of their values counts as the number that it is."""
        return [*(column for column, sign in self.signs.items() if sign), *(self.bands or ())]

    @property
    def neurons(self) -> int:
        """The most units that a network has room for at first."""
        if self.allowed_groups == []:
            return 0
        return FIRST_NEURONS if self.n_neurons == "auto" else int(self.n_neurons)

    @property
    def degree(self) -> int:
        return 3 if self.depth == 3 else 2

    @property
    def method(self) -> str:
        """The name of the solver."""
        return "refined" if self.solver == "auto" else self.solver

    @property
    def allows_curves(self) -> bool:
        """Whether nothing that was asked for rules them out."""
        return self.n_neurons != 0 and self.whiten and self.dtype != "int8"

    @property
    def names_a_network(self) -> bool:
        """Whether the user has asked for a particular network of the features, to which a fit must add nothing."""
        return (
            {self.depth, self.solver, self.alpha} != {"auto"}
            or self.certify is True
            or not self.allows_curves
        )

    @property
    def allows_layers(self) -> bool:
        """Whether a fit may add product layers that were not asked for."""
        is_free = {self.n_neurons, self.depth, self.solver, self.alpha} == {"auto"}
        return is_free and self.certify is not True and self.whiten and self.device == "cpu"

    def block(self, default: int) -> int:
        """The most units that one greedy step adds."""
        return default if self.block_size == "auto" else int(self.block_size)
