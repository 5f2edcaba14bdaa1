"""The settings of a GECO fit. To add an option, add one field to `Settings`.

Each field's help text is shown by `dpoly train --help` and in the docstrings of the estimators.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dpoly.errors import DpolyError
from dpoly.losses import LOSSES, default_loss
from dpoly.options import (
    ColumnName,
    Edges,
    Fractions,
    Groups,
    LabelWeights,
    Name,
    Number,
    OneOf,
    Options,
    Section,
    Signs,
    option,
    seed_option,
)

MAX_NEURONS = 2000
# The number of product layers is limited because each further layer doubles the time of an exact explanation.
MAX_LAYERS = 8
# The rows are split into at most this many shares, which are parts that take stochastic steps in parallel.
MAX_SHARES = 64
# With n_neurons="auto", a fit starts with this limit on the hidden units, and raises it if validation improves.
FIRST_NEURONS = 40
_PENALTY = Number(0, 1e12, words=("auto",))
_SWITCH = OneOf(True, False)


@dataclass(frozen=True)
class Solver:
    """An entry of `SOLVERS`. `revises` says whether later steps can change or drop units that earlier steps added."""

    module: str
    revises: bool

    @property
    def step(self) -> Callable[..., Any]:
        """The solver's `step` function. It is imported on first use, so that `--help` does not load NumPy."""
        return importlib.import_module(self.module).step


SOLVERS = {
    "refined": Solver("dpoly.geco.solvers.refined", revises=True),
    "corrective": Solver("dpoly.geco.solvers.corrective", revises=False),
    "greedy": Solver("dpoly.geco.solvers.greedy", revises=False),
}


@dataclass(frozen=True)
class Settings(Options):
    """Every option of a GECO fit. Contradictory combinations are refused on construction.

    The order of the fields is the order of the estimators' parameters. A `task` or `loss` of None is chosen from
    the data.
    """

    n_neurons: int | str = option(
        "auto",
        Number(0, MAX_NEURONS, whole=True, words=("auto",)),
        "The network has at most this many hidden units. The penalty may leave fewer, and 0 gives a linear model. "
        f"With 'auto', the limit starts at {FIRST_NEURONS} and doubles while the validation score improves, except on "
        "large data with product layers or sparse counts.",
        flag="--neurons",
        section=Section.MODEL,
    )
    depth: int | str = option(
        "auto",
        Number(2, 3, whole=True, words=("auto",)),
        "At depth 2, each hidden unit is the square of a linear function. Depth 3 also has cubic units, which are "
        "products of three linear functions. The value 'auto' means 2.",
        section=Section.MODEL,
    )
    curves: bool | str = option(
        "auto",
        OneOf("auto", True, False),
        "Pass each numeric column through a learned piecewise-linear curve, in which a missing value has an effect of "
        "its own. With 'auto', validation decides this for a table, unless depth, solver or alpha is given.",
        section=Section.MODEL,
    )
    layers: int | str = option(
        "auto",
        Number(0, MAX_LAYERS, whole=True, words=("auto",)),
        "Train this many product layers beside the GECO network, so that many columns can interact at once. The value "
        "0 gives the GECO network alone. With 'auto', four layers are kept if they improve the validation score, "
        "unless the number of neurons, depth, solver or alpha is given.",
        section=Section.MODEL,
    )
    impute: bool = option(
        False,
        _SWITCH,
        "Replace each missing number by its column's mean, even in a model with curves, which would otherwise learn "
        "an effect for missing values.",
        section=Section.ENCODING,
    )
    time: str | int | None = option(
        None,
        ColumnName(),
        "This column of dates or numbers orders the rows in time. The fit then validates on the latest fifth of the "
        "rows, and not on a random fifth.",
        section=Section.VALIDATION,
    )
    monotonic_cst: Any = option(
        None,
        Signs(),
        "Give 1 for each column in which the prediction must never decrease, and -1 for each in which it must never "
        "increase. Such a column interacts with no other column.",
        flag="",
        section=Section.CONSTRAINTS,
    )
    interaction_cst: Any = option(
        None,
        Groups(),
        "Only these pairs of columns may interact. An empty list gives an additive model.",
        flag="",
        section=Section.CONSTRAINTS,
    )
    bands: Any = option(
        None,
        Edges(),
        "Make the effect of each listed column a step function that changes at the given edges, such as "
        "{'age': [25, 40]}. A value on an edge belongs to the band above the edge.",
        flag="",
        section=Section.CONSTRAINTS,
    )
    offset: str | int | None = option(
        None,
        ColumnName(),
        "Add this column to the raw prediction as a known term, and do not use it as a feature. An example is the "
        "logarithm of an exposure.",
        tasks=(),
        section=Section.ROLES,
    )
    task: str | None = option(
        None,
        OneOf(None, *LOSSES),
        "Predict a class, a number, or several labels whose target columns hold 0 or 1. By default, a target is taken "
        "as classes if it is text, or has up to 20 different whole numbers that do not look like counts.",
        tasks=(),
        section=Section.COMMON,
    )
    loss: str | None = option(
        None,
        Name(*dict.fromkeys(name for names in LOSSES.values() for name in names)),
        "The fit minimises this loss. "
        + " ".join(f"The task {task} takes {', '.join(names)}." for task, names in LOSSES.items())
        + " The first loss of each task is its default.",
        defaults={task: default_loss(task) for task in LOSSES},
        section=Section.LOSS,
    )
    huber_delta: float = option(
        0.25,
        Number(1e-9, 1e9),
        "The Huber loss changes from quadratic to linear at an error of this many standard deviations of the target.",
        tasks=("regress",),
        section=Section.LOSS,
    )
    tweedie_power: float = option(
        1.5,
        Number(1, 2),
        "The Tweedie loss assumes that the target's variance is proportional to this power of its mean. The power 1 "
        "gives the Poisson loss, and 2 gives the Gamma loss.",
        tasks=("regress",),
        section=Section.LOSS,
    )
    quantile: Any = option(
        None,
        Fractions(),
        "The quantile loss predicts this quantile of the target, such as 0.9, and by default the median. Several "
        "quantiles give one output each, and their predictions never cross.",
        tasks=("regress",),
        section=Section.LOSS,
    )
    class_weight: Any = option(
        None,
        LabelWeights(),
        "Weight each row by its class. Give a weight for each label, or 'balanced' for the same total weight in every "
        "class.",
        tasks=("classify",),
        section=Section.LOSS,
    )
    alpha: float | str = option(
        "auto",
        _PENALTY,
        "This is the strength of the penalty on the hidden units, whose size is measured on whitened features. A "
        "higher value gives a simpler model. With 'auto', it is chosen by validation.",
        section=Section.PENALTIES,
    )
    linear_alpha: float | str = option(
        "auto",
        _PENALTY,
        "This is the strength of the ridge penalty on the linear weights. With 'auto', it is chosen together with "
        "alpha, or is half of alpha if alpha is given.",
        section=Section.PENALTIES,
    )
    cube_alpha: float | str = option(
        "auto",
        _PENALTY,
        "This is the strength of the penalty on the cubic units of depth 3. With 'auto', it is chosen after alpha, or "
        "equals alpha if alpha is given.",
        section=Section.PENALTIES,
    )
    frequency_power: float | str = option(
        "auto",
        Number(0, 1, words=("auto",)),
        "For data with many categories or other sparse counts, each feature's penalty is scaled by its frequency "
        "raised to this power. With 'auto', the power is chosen among 0, 0.5 and 1 together with alpha, or is 0.5 if "
        "alpha is given.",
        section=Section.PENALTIES,
    )
    solver: str = option(
        "auto",
        OneOf("auto", *SOLVERS),
        "The solver decides what is optimised after each greedy step adds units. The solver 'refined' descends on all "
        "weights, 'corrective' refits the quadratic form within the span of the units (for one output at depth 2), "
        "and 'greedy' refits the output weights. The value 'auto' means 'refined'.",
        section=Section.SOLVER,
    )
    whiten: bool = option(
        True,
        _SWITCH,
        "Whiten the features, which decorrelates them and scales them to unit variance. Without whitening and with "
        "alpha 0, the greedy and corrective solvers run as published in the GECO paper.",
        section=Section.SOLVER,
    )
    block_size: int | str = option(
        "auto",
        Number(1, MAX_NEURONS, whole=True, words=("auto",)),
        "Each greedy step adds at most this many hidden units. With 'auto', the refined solver adds many at once, and "
        "the other solvers add one.",
        section=Section.SOLVER,
    )
    eigensolver: str = option(
        "auto",
        OneOf("auto", "krylov", "power"),
        "A model with one output finds its new units as eigenvectors, by block Krylov iteration or by power iteration. "
        "With 'auto', it uses block Krylov iteration, or decomposes the dense matrix where that is cheaper.",
        section=Section.SOLVER,
    )
    tensor_step: str = option(
        "alternating",
        OneOf("alternating", "paper"),
        "At depth 3, new cubic units are found by alternating power iteration, or by the randomised method in Figure 1 "
        "of the GECO paper.",
        section=Section.SOLVER,
    )
    tau: float = option(
        0.1,
        Number(1e-6, 1 - 1e-6),
        "The tensor step 'paper' allows this relative error in the eigenvalues that it computes.",
        section=Section.SOLVER,
    )
    delta: float = option(
        0.1,
        Number(1e-12, 1 - 1e-6),
        "The tensor step 'paper' may miss its approximation guarantee with this probability.",
        section=Section.SOLVER,
    )
    tol: float | str = option(
        "auto",
        Number(0, 1, words=("auto",)),
        "Descent stops when its iterations lower the objective by less than this fraction. With 'auto', the tolerance "
        "follows from the data and the other settings.",
        section=Section.SOLVER,
    )
    max_iter: int = option(
        1000,
        Number(1, whole=True),
        "The fit takes at most this many iterations over all rows. For the greedy and corrective solvers, the limit "
        "applies to each refit.",
        section=Section.SOLVER,
    )
    max_seconds: float | None = option(
        None,
        Number(1e-3, words=(None,)),
        "Stop after this many seconds, including the time to read the data, and keep the best model so far. By "
        "default there is no time limit.",
        section=Section.COMMON,
    )
    shares: int | str = option(
        "auto",
        Number(1, MAX_SHARES, whole=True, words=("auto",)),
        "On large data and for product layers, the rows are split into this many parts, which take stochastic gradient "
        "steps in parallel. With 'auto', the number follows from the numbers of rows and threads. The same number and "
        "seed give the same model on any cluster.",
        section=Section.SOLVER,
    )
    early_stopping: bool = option(
        False,
        _SWITCH,
        "Keep the model from the greedy step with the best validation score. Without separate validation data, a "
        "fifth of the rows is held out for this.",
        section=Section.VALIDATION,
    )
    certify: bool | str = option(
        "auto",
        OneOf("auto", True, False),
        "Compute the duality gap, which bounds how far the objective is above its global minimum. With 'auto', the gap "
        "is computed where it exists and is cheap.",
        section=Section.SOLVER,
    )
    dtype: str = option(
        "auto",
        OneOf("auto", "int8", "float32", "float64"),
        "The features are held in memory in this type. With 'auto', it is float64 for up to four million values (or "
        "up to 6,000 rows with curves or sparse counts), int8 for large dense data where rounding is harmless, and "
        "otherwise float32.",
        section=Section.CLUSTER,
    )
    device: str = option(
        "cpu",
        OneOf("cpu", "cuda"),
        "The rows are held and processed on this device. The device 'cuda' needs an NVIDIA GPU and CuPy.",
        section=Section.CLUSTER,
    )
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
        """Refuses the settings that cannot be combined with monotone columns, allowed pairs or bands."""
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
        """The groups of columns that may interact, or None if interactions are not restricted."""
        if isinstance(self.interaction_cst, str):
            return [] if self.interaction_cst == "no_interactions" else None
        return None if self.interaction_cst is None else list(self.interaction_cst)

    @property
    def signs(self) -> dict[Any, int]:
        """`monotonic_cst` as a dictionary from a column's name or position to 1, -1 or 0."""
        return {column: int(sign) for column, sign in Signs.entries(self.monotonic_cst)}

    @property
    def is_monotone(self) -> bool:
        return any(self.signs.values())

    @property
    def restricts_units(self) -> bool:
        """Whether hidden units may use only some columns, because of monotone columns or a list of allowed pairs."""
        return bool(self.allowed_groups) or self.is_monotone

    @property
    def is_constrained(self) -> bool:
        return self.is_monotone or self.interaction_cst is not None or bool(self.bands)

    @property
    def is_penalised_glm(self) -> bool:
        """Whether the fit is a constrained generalised linear model with a penalty that the user gave.

        Other software can reproduce the rating factors of such a model, so it is solved to a tight tolerance.
        """
        return self.is_constrained and not self.neurons and {self.alpha, self.linear_alpha} != {"auto"}

    @property
    def shaped_columns(self) -> list[Any]:
        """The monotone or banded columns. No extreme value in them, such as -999, is taken to mean missing."""
        return [*(column for column, sign in self.signs.items() if sign), *(self.bands or ())]

    @property
    def neurons(self) -> int:
        """The limit on the number of hidden units at the start of the fit."""
        if self.allowed_groups == []:
            return 0
        return FIRST_NEURONS if self.n_neurons == "auto" else int(self.n_neurons)

    @property
    def degree(self) -> int:
        return 3 if self.depth == 3 else 2

    @property
    def method(self) -> str:
        """The solver's key in `SOLVERS`, with "auto" resolved."""
        return "refined" if self.solver == "auto" else self.solver

    @property
    def allows_curves(self) -> bool:
        """Whether the other settings permit curves, which need hidden units, whitening and unrounded features."""
        return self.n_neurons != 0 and self.whiten and self.dtype != "int8"

    @property
    def asks_for_plain_network(self) -> bool:
        """Whether the settings ask for a specific network on the plain features, so a fit adds no curves unasked."""
        return (
            {self.depth, self.solver, self.alpha} != {"auto"}
            or self.certify is True
            or not self.allows_curves
        )

    @property
    def allows_layers(self) -> bool:
        """Whether the other settings let a fit with layers="auto" try product layers."""
        is_free = {self.n_neurons, self.depth, self.solver, self.alpha} == {"auto"}
        return is_free and self.certify is not True and self.whiten and self.device == "cpu"

    def block(self, default: int) -> int:
        """The most hidden units that one greedy step adds: `block_size`, or `default` if that is "auto"."""
        return default if self.block_size == "auto" else int(self.block_size)
