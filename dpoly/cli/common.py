"""What the commands share: options, output, and turning mistakes into messages."""

import atexit
import functools
import gc
import json
import logging
import operator
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import click

from dpoly.engine.launch import start_fork_server
from dpoly.errors import DpolyError

if TYPE_CHECKING:
    from dpoly.engine.connect import Where
    from dpoly.engine.protocol import Backend
    from dpoly.monitor.progress import Progress
    from dpoly.monitor.run import Run

Command = Callable[..., Any]
READING = (
    "dpoly.reading"  # Under this key, click's context has the options for reading files that were given.
)
NAMED_FILES = 3  # A run names this many of its files, and counts the rest.


class Commands(click.Group):
    """Ends a mistake or a signal with a message and no traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        before, thresholds = signal.signal(signal.SIGTERM, _terminate), gc.get_threshold()
        # Importing the libraries makes a million lasting objects, which the collector would visit again and again.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        # dask logs a failure with a traceback. dpoly reports the same failure in one sentence.
        logging.disable(logging.ERROR)
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (DpolyError, OSError) as error:
            raise click.ClickException(_with_notes(str(error), error)) from error
        except Exception as error:
            # The clients of S3 and of web servers have errors of their own for a server that does not answer.
            if type(error).__module__.partition(".")[0] not in ("botocore", "aiohttp"):
                raise
            raise click.ClickException(
                _with_notes(f"The storage cannot be reached: {error}", error)
            ) from error
        except KeyboardInterrupt as stop:
            click.echo(_with_notes("Interrupted.", stop), err=True)
            sys.exit(128 + (stop.args[0] if stop.args else signal.SIGINT))
        finally:
            signal.signal(signal.SIGTERM, before)
            logging.disable(logging.NOTSET)
            gc.set_threshold(*thresholds)


def _terminate(number: int, frame: Any) -> None:
    raise KeyboardInterrupt(number)


def _with_notes(text: str, error: BaseException) -> str:
    return "\n".join([text, *getattr(error, "__notes__", [])])


def options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Several click decorators as one."""
    return lambda command: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


overwrite = click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
_file = click.Path(exists=True, dir_okay=False)
_CLUSTER: dict[str, dict[str, Any]] = {
    "scheduler": {"metavar": "ADDRESS", "help": "Use the running dask scheduler at this address."},
    "scheduler_file": {"metavar": "FILE", "help": "Use the scheduler that wrote this file."},
    "workers": {
        "type": click.IntRange(0, 512),
        "metavar": "N",
        "help": "Workers of a local cluster; 0 runs in this process.",
    },
    "memory_limit": {"metavar": "SIZE", "help": "Memory of each local worker, such as 4GB."},
    "dashboard_address": {
        "metavar": "HOST:PORT",
        "help": "Where a local cluster serves its dashboard [127.0.0.1:8787].",
    },
    "tls_ca_file": {"type": _file, "help": "The authority that signed the cluster's certificates."},
    "tls_cert": {"type": _file, "help": "This client's certificate."},
    "tls_key": {"type": _file, "help": "Its private key, if that is in another file."},
}


def on_cluster(command: Command, names: Sequence[str] = tuple(_CLUSTER)) -> Command:
    """Adds the options that say where to compute, and passes them as `where`."""

    @functools.wraps(command)
    def with_where(**arguments: Any) -> Any:
        remote = (
            arguments["scheduler"] or arguments["scheduler_file"] or os.environ.get("DASK_SCHEDULER_ADDRESS")
        )
        starts_one = "workers" in names and click.get_current_context().info_name != "inspect"
        if starts_one and not remote and arguments["workers"] != 0:
            start_fork_server()
        from dpoly.engine.connect import Where

        return command(where=Where(**{name: arguments.pop(name) for name in names}), **arguments)

    return options(*(click.option(f"--{name.replace('_', '-')}", **_CLUSTER[name]) for name in names))(
        with_where
    )


def on_running_cluster(command: Command) -> Command:
    """`on_cluster` for a command that starts no cluster of its own."""
    return on_cluster(command, [name for name in _CLUSTER if name.startswith(("scheduler", "tls"))])


def reports(command: Command) -> Command:
    """Passes a `progress` display, and prints the dictionary that the command returns.

    A command may return a second, shorter one, which is printed unless --json is given.
    """

    @click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
    @click.option("--quiet", "-q", is_flag=True, help="Show no progress.")
    @functools.wraps(command)
    def printing(as_json: bool, quiet: bool, **arguments: Any) -> None:
        from dpoly.monitor.progress import Progress
        from dpoly.monitor.text import as_text

        with Progress(quiet) as progress:
            result = command(progress=progress, **arguments)
        result, short = result if isinstance(result, tuple) else (result, result)
        plain = operator.methodcaller("item")  # This turns a NumPy scalar into Python's.
        click.echo(json.dumps(result, allow_nan=False, default=plain) if as_json else as_text(short))

    return printing


@contextmanager
def computing(where: "Where", progress: "Progress", run: "Run | None" = None) -> Iterator["Backend"]:
    """The `run`, if there is one, gets what `progress` is told, and ends with the block."""
    from dpoly.engine.connect import connect
    from dpoly.jobs.log import announced

    if where.workers != 0:
        progress.status("connecting to the cluster" if where.remote else "starting a local cluster")
    with connect(where, progress.say) as backend, announced(backend, run) if run else nullcontext():
        progress.run = run
        if link := getattr(backend, "dashboard", None):
            progress.say(f"Dashboard: {link.removesuffix('/status')}/{'dpoly' if run else 'status'}")
        yield backend


def run_of(data: str | Sequence[str], output: str | None, name: str | None = None) -> "Run":
    """The record of the present command."""
    from dpoly.files import without_secrets
    from dpoly.monitor.run import Run

    context, files = click.get_current_context(), [data] if isinstance(data, str) else data
    name = name or without_secrets(output or files[0]).rstrip("/").rpartition("/")[2]
    named, more = ", ".join(map(without_secrets, files[:NAMED_FILES])), len(files) - NAMED_FILES

    def location(option: str) -> str | None:
        return without_secrets(value) if (value := context.params.get(option)) else None

    return Run(
        str(context.info_name),
        name,
        f"{named} and {more:,} more" if more > 0 else named,
        output and without_secrets(output),
        data_options=context.meta.get(READING, {})
        | given({option: location(option) for option in ("validation", "warm_start")}),
        checkpoint=location("checkpoint"),
    )


def choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """The options that the user set. The others keep the defaults of the code that takes them."""
    return {name: value for name, value in arguments.items() if value is not None and value != ()}
