"""What the commands share: common options, the printing of results, and the reporting of errors."""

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

from dpoly.cli.declare import PATH, TopicGroup, option
from dpoly.engine.launch import start_fork_server
from dpoly.errors import DpolyError
from dpoly.options import Section

if TYPE_CHECKING:
    from dpoly.engine.connect import Where
    from dpoly.engine.protocol import Backend
    from dpoly.monitor.progress import Progress
    from dpoly.monitor.run import Run

Command = Callable[..., Any]
# The key in click's `Context.meta` that holds the file-reading options which the user gave.
READING = "dpoly.reading"
# The record of a run lists at most this many of its input files by name, and only counts the others.
NAMED_FILES = 3


class Commands(TopicGroup):
    """The `dpoly` command group. A user's mistake, Ctrl-C or SIGTERM ends with a message and no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        before, thresholds = signal.signal(signal.SIGTERM, _terminate), gc.get_threshold()
        # Importing the libraries creates about a million long-lived objects. A higher threshold, and freezing the
        # objects at exit, keep the garbage collector from scanning them repeatedly.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        # Logging is silenced because dask logs a traceback for each failure that dpoly reports in one sentence.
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
            # When a server does not answer, the S3 and HTTP clients raise their own types and not OSError.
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
    """Handles SIGTERM like Ctrl-C. The exception carries the signal's number, which sets the exit status."""
    raise KeyboardInterrupt(number)


def _with_notes(text: str, error: BaseException) -> str:
    return "\n".join([text, *getattr(error, "__notes__", [])])


def options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Combines several click decorators into one, as if they were stacked in this order."""
    return lambda command: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


overwrite = option(
    "--overwrite", section=Section.COMMON, is_flag=True, help="Replace the output if it exists."
)
_file = click.Path(exists=True, dir_okay=False)
# The options that say where to compute. Each key is a field of `Where`, and gives the option its name.
_CLUSTER: dict[str, dict[str, Any]] = {
    "workers": {
        "type": click.IntRange(0, 512),
        "metavar": "N",
        "help": "Start a local cluster with this many worker processes. With 0, compute in this process and start "
        "no cluster. By default, dask chooses the number from the processor's cores.",
    },
    "memory_limit": {"metavar": "SIZE", "help": "Limit each local worker to this much memory, such as 4GB."},
    "scheduler": {"metavar": "ADDRESS", "help": "Use the running dask scheduler at this address."},
    "scheduler_file": {
        "type": PATH,
        "metavar": "FILE",
        "help": "Use the running dask scheduler that wrote its address to this file.",
    },
    "dashboard_address": {
        "metavar": "HOST:PORT",
        "help": "Serve the local cluster's dashboard at this address.",
        "shown_default": "127.0.0.1:8787",
    },
    "tls_ca_file": {
        "type": _file,
        "help": "Verify the cluster's TLS certificates with this certificate authority.",
    },
    "tls_cert": {"type": _file, "help": "Present this TLS certificate to the cluster."},
    "tls_key": {
        "type": _file,
        "help": "Read the private key of --tls-cert from this file, if it is kept separately.",
    },
}


def on_cluster(command: Command, names: Sequence[str] = tuple(_CLUSTER)) -> Command:
    """Adds the options that say where to compute, and passes their values to the command as one `where`."""

    @functools.wraps(command)
    def with_where(**arguments: Any) -> Any:
        remote = (
            arguments["scheduler"] or arguments["scheduler_file"] or os.environ.get("DASK_SCHEDULER_ADDRESS")
        )
        starts_one = "workers" in names and click.get_current_context().info_name != "inspect"
        if starts_one and not remote and arguments["workers"] != 0:
            # The workers' fork server starts first, so that its imports overlap those of this process.
            start_fork_server()
        from dpoly.engine.connect import Where

        return command(where=Where(**{name: arguments.pop(name) for name in names}), **arguments)

    flags = (
        option(f"--{name.replace('_', '-')}", section=Section.CLUSTER, **_CLUSTER[name]) for name in names
    )
    return options(*flags)(with_where)


def on_running_cluster(command: Command) -> Command:
    """Like `on_cluster`, but without the options for a local cluster, for a command that never starts one."""
    return on_cluster(command, [name for name in _CLUSTER if name.startswith(("scheduler", "tls"))])


def reports(command: Command) -> Command:
    """Adds --json and --quiet, passes the command a `progress` display, and prints the dictionary that it returns.

    A command may instead return a pair: the full result, which --json prints, and a summary to print otherwise.
    """

    @option(
        "--json",
        "as_json",
        section=Section.MESSAGES,
        is_flag=True,
        help="Print the result as one JSON object.",
    )
    @option(
        "--quiet", "-q", section=Section.MESSAGES, is_flag=True, help="Show no progress on standard error."
    )
    @functools.wraps(command)
    def printing(as_json: bool, quiet: bool, **arguments: Any) -> None:
        from dpoly.monitor.progress import Progress
        from dpoly.monitor.text import as_text

        with Progress(quiet) as progress:
            result = command(progress=progress, **arguments)
        result, short = result if isinstance(result, tuple) else (result, result)
        plain = operator.methodcaller("item")  # This converts a NumPy scalar to a Python number.
        click.echo(json.dumps(result, allow_nan=False, default=plain) if as_json else as_text(short))

    return printing


@contextmanager
def computing(where: "Where", progress: "Progress", run: "Run | None" = None) -> Iterator["Backend"]:
    """Connects to the cluster that `where` names, or starts one, and yields its backend.

    If a `run` is given, it is shown on the dashboard, receives the updates of `progress`, and is marked as ended
    when the `with` block is left.
    """
    from dpoly.engine.connect import connect
    from dpoly.jobs.log import announced

    if where.workers != 0:
        progress.status("connecting to the cluster" if where.remote else "starting a local cluster")
    with connect(where, progress.say) as backend, announced(backend, run) if run else nullcontext():
        progress.run = run
        if link := getattr(backend, "dashboard", None):
            progress.say(f"Dashboard: {link.removesuffix('/status')}/{'dpoly' if run else 'status'}")
        yield backend


def new_run(data: str | Sequence[str], output: str | None, name: str | None = None) -> "Run":
    """A new record of the current command, for the dashboard and the report. Secrets are removed from its URLs."""
    from dpoly.files import without_secrets
    from dpoly.monitor.run import Run

    context, files = click.get_current_context(), [data] if isinstance(data, str) else data
    name = name or without_secrets(output or files[0]).rstrip("/").rpartition("/")[2]
    named, more = ", ".join(map(without_secrets, files[:NAMED_FILES])), len(files) - NAMED_FILES

    def location(key: str) -> str | None:
        return without_secrets(value) if (value := context.params.get(key)) else None

    return Run(
        str(context.info_name),
        name,
        f"{named} and {more:,} more" if more > 0 else named,
        output and without_secrets(output),
        data_options=context.meta.get(READING, {})
        | given({key: location(key) for key in ("validation", "warm_start")}),
        checkpoint=location("checkpoint"),
    )


def choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """Keeps only the options that the user set, so that the receiving code applies its own defaults to the rest."""
    return {name: value for name, value in arguments.items() if value is not None and value != ()}
