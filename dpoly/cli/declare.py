"""Declaring commands and options so that `--help` is grouped under headings and the shell completes paths.

Every option names its `Section` and every command its `Topic` where it is declared. The help is laid out from
those declarations, so there is no separate list from which a new option or command could be left out.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import Any

import click
from click.shell_completion import CompletionItem

from dpoly.options import Section


class Topic(Enum):
    """The headings under which `dpoly --help` lists the commands, in the order in which they are shown."""

    MAIN = "Main commands"
    MODELS = "Examining and exporting models"
    PHOTOGRAPHS = "Detecting objects in photographs"
    OTHER = "Other commands"


class SectionedOption(click.Option):
    """An option that `--help` lists under the heading of its section."""

    def __init__(self, *names: Any, section: Section, **attributes: Any) -> None:
        super().__init__(*names, **attributes)
        self.section = section


def option(*names: str, section: Section, help: str, shown_default: Any = None, **attributes: Any) -> Any:
    """Like `click.option`, but with a section and a help text, which ends with `shown_default` if that is given.

    The shown default is separate from click's `default`, because most options are passed as None when they are
    left out, and the code that receives them applies the default.
    """
    help += " It can be repeated." if attributes.get("multiple") else ""
    help += "" if shown_default is None else f"  [default: {shown_default}]"
    return click.option(*names, cls=SectionedOption, section=section, help=help, **attributes)


def _section_of(parameter: click.Parameter) -> Section:
    """The parameter's section. Arguments and click's own --help declare none."""
    if isinstance(parameter, SectionedOption):
        return parameter.section
    return Section.COMMON if isinstance(parameter, click.Argument) else Section.MESSAGES


class Subcommand(click.Command):
    """A command whose help lists the options by section, and ends with examples."""

    def __init__(self, *args: Any, topic: Topic, examples: Sequence[str], **attributes: Any) -> None:
        super().__init__(*args, **attributes)
        self.topic, self.examples = topic, examples
        # The sort is stable, so the arguments, and the options within a section, stay in their declared order.
        self.params.sort(key=lambda parameter: list(Section).index(_section_of(parameter)))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        for section, members in itertools.groupby(options, _section_of):
            with formatter.section(section.value):
                formatter.write_dl([record for each in members if (record := each.get_help_record(ctx))])

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples" if len(self.examples) > 1 else "Example"):
            # An example is not wrapped, so that it can be copied as one line.
            for example in self.examples:
                formatter.write(f"{' ' * formatter.current_indent}{example}\n")


def subcommand(
    topic: Topic, *examples: str, name: str | None = None
) -> Callable[[Callable[..., Any]], Subcommand]:
    """Like `click.command`, with the command's heading in `dpoly --help` and the examples that end its own help."""
    return click.command(name, cls=Subcommand, topic=topic, examples=examples)


class TopicGroup(click.Group):
    """A group of `Subcommand`s whose help lists them by topic, before the group's own options."""

    commands: dict[str, Any]

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(self.commands, key=lambda name: list(Topic).index(self.commands[name].topic))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        commands = (self.commands[name] for name in self.list_commands(ctx))
        for topic, members in itertools.groupby(commands, lambda command: command.topic):
            with formatter.section(topic.value):
                formatter.write_dl(
                    [(each.name.ljust(width), each.get_short_help_str(200)) for each in members]
                )
        click.Command.format_options(self, ctx, formatter)


class Location(click.types.StringParamType):
    """A path or a URL, which is passed on as it was typed. The shell completes it from the local files.

    Unlike `click.Path` it checks nothing, so that each command can say in its own words what is wrong.
    """

    name = "path"

    def __init__(self, folders_only: bool = False) -> None:
        self.folders_only = folders_only

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        return [CompletionItem(incomplete, type="dir" if self.folders_only else "file")]


# The shell completes a PATH to a file or a folder, such as a store, and a FOLDER to a folder only.
PATH, FOLDER = Location(), Location(folders_only=True)


def suggests(words: Iterable[str]) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """A `shell_complete` function that offers these words, for an option that accepts other values too."""
    offered = tuple(words)
    return lambda ctx, param, incomplete: [word for word in offered if word.startswith(incomplete.lower())]
