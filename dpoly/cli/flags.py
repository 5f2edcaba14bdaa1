"""The command-line flags that are generated from the options of a settings class (see `dpoly.options`)."""

from collections.abc import Callable
from typing import Any

import click

from dpoly.cli.common import Command, choice, options
from dpoly.cli.declare import option, suggests
from dpoly.options import ColumnName, Fractions, LabelWeights, Name, Number, OneOf, Option, Options


def flags_of(settings: type[Options]) -> Callable[[Command], Command]:
    """A decorator that adds a flag for each option of the settings. A flag that is left out is passed as None."""
    return options(*(_flag(name, each) for name, each in settings.declared().items() if each.flag != ""))


def _flag(name: str, declared: Option) -> Callable[[Command], Command]:
    """The click option for one setting. Its type, metavar and completion follow from the values that it accepts."""
    flag, accepts, shown = declared.flag or f"--{name.replace('_', '-')}", declared.accepts, declared.default
    kind: dict[str, Any]
    if isinstance(accepts, Number):
        number, metavar = (int, "N") if accepts.whole else (float, "NUMBER")
        kind = {"type": number, "metavar": metavar}
        if "auto" in accepts.words:
            kind = {
                "type": NumberOrAuto(number),
                "metavar": f"{metavar}|auto",
                "shell_complete": suggests(["auto"]),
            }
    elif isinstance(accepts, Name):
        kind = {"metavar": "NAME", "callback": _registered_name, "shell_complete": suggests(accepts.known)}
    elif isinstance(accepts, ColumnName):
        kind = {"metavar": "COLUMN"}
    elif isinstance(accepts, Fractions):
        kind = {"metavar": "Q", "multiple": True, "callback": _shares}
    elif isinstance(accepts, LabelWeights):
        kind = {
            "metavar": "balanced|LABEL=WEIGHT",
            "multiple": True,
            "callback": _label_weights,
            "shell_complete": suggests(["balanced"]),
        }
    elif not isinstance(accepts, OneOf):
        raise TypeError(f"The command line has no form for the option {name}.")
    elif True in accepts.values:
        on, off = flag, f"--no-{flag[2:]}"
        flag, kind = f"{on}/{off}", {"default": None}
        shown = {True: on, False: off, "auto": "auto, when neither flag is given"}.get(shown)
    else:
        kind = {"type": choice(*filter(None, accepts.values))}
    return option(flag, name, section=declared.section, help=declared.help, shown_default=shown, **kind)


def _registered_name(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    """Spells a name as the registries do, so that Squared-Hinge means squared_hinge."""
    return value and value.lower().replace("-", "_")


def _shares(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> Any:
    """Parses repeated or comma-separated numbers into one float, a sorted list of several, or None."""
    try:
        shares = sorted({float(each) for value in values for each in value.split(",")})
    except ValueError:
        raise click.BadParameter("give a number such as 0.9, or several such as 0.1,0.5,0.9.") from None
    return shares[0] if len(shares) == 1 else shares or None


def _label_weights(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> Any:
    """Parses the word "balanced", or LABEL=WEIGHT pairs into a dictionary."""
    if not values or values == ("balanced",):
        return values[0] if values else None
    try:
        return {label: float(weight) for label, weight in (value.rsplit("=", 1) for value in values)}
    except ValueError:
        raise click.BadParameter("give 'balanced', or LABEL=WEIGHT once for each class.") from None


class NumberOrAuto(click.ParamType):
    """A value that is either a number of the type `kind` or the word "auto"."""

    name = "auto|number"

    def __init__(self, kind: type = float) -> None:
        self.kind = kind

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return "auto" if str(value).lower() == "auto" else self.kind(value)
        except ValueError:
            self.fail(f"{value!r} is neither 'auto' nor a {'whole ' * (self.kind is int)}number.", param, ctx)
