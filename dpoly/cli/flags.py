"""The flags of a command, made from the options that a settings class declares."""

from collections.abc import Callable
from typing import Any

import click

from dpoly.cli.common import Command, choice, options
from dpoly.options import ColumnName, LabelWeights, Name, Number, OneOf, Option, Options, Shares


def flags_of(settings: type[Options]) -> Callable[[Command], Command]:
    """A flag for each option. One that the user leaves out is passed as None."""
    return options(
        *(_flag(name, option) for name, option in settings.declared().items() if option.flag != "")
    )


def _flag(name: str, option: Option) -> Callable[[Command], Command]:
    flag, accepts = option.flag or f"--{name.replace('_', '-')}", option.accepts
    shown = "" if option.default is None or isinstance(option.default, bool) else f"  [{option.default}]"
    kind: dict[str, Any]
    if isinstance(accepts, Number):
        number = int if accepts.whole else float
        kind = {"type": NumberOr(number)} if "auto" in accepts.words else {"type": number}
    elif isinstance(accepts, Name):
        kind = {"metavar": "NAME", "callback": _registered_name}
    elif isinstance(accepts, ColumnName):
        kind = {"metavar": "COLUMN"}
    elif isinstance(accepts, Shares):
        kind, shown = {"metavar": "Q", "multiple": True, "callback": _shares}, " Repeatable."
    elif isinstance(accepts, LabelWeights):
        kind = {"metavar": "balanced|LABEL=WEIGHT", "multiple": True, "callback": _label_weights}
        shown = " Repeatable."
    elif not isinstance(accepts, OneOf):
        raise TypeError(f"The command line has no form for the option {name}.")
    elif True in accepts.values:
        flag, kind = f"{flag}/--no-{flag[2:]}", {"default": None}
        shown = f"  [{'on' if option.default else 'off'}]" if isinstance(option.default, bool) else shown
    else:
        kind = {"type": choice(*filter(None, accepts.values))}
    return click.option(flag, name, help=option.help + shown, **kind)


def _registered_name(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    return value and value.lower().replace("-", "_")


def _shares(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> Any:
    try:
        shares = sorted({float(each) for value in values for each in value.split(",")})
    except ValueError:
        raise click.BadParameter("give a number such as 0.9, or several such as 0.1,0.5,0.9.") from None
    return shares[0] if len(shares) == 1 else shares or None


def _label_weights(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> Any:
    if not values or values == ("balanced",):
        return values[0] if values else None
    try:
        return {label: float(weight) for label, weight in (value.rsplit("=", 1) for value in values)}
    except ValueError:
        raise click.BadParameter("give 'balanced', or LABEL=WEIGHT once for each class.") from None


class NumberOr(click.ParamType):
    """A number, or the word auto."""

    name = "auto|number"

    def __init__(self, kind: type = float) -> None:
        self.kind = kind

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return "auto" if str(value).lower() == "auto" else self.kind(value)
        except ValueError:
            self.fail(f"{value!r} is neither 'auto' nor a {'whole ' * (self.kind is int)}number.", param, ctx)
