"""Timing, the choice of methods, and the printing of results as Markdown tables."""

import itertools
import os
import tempfile
import time
import timeit
import warnings
from concurrent.futures import ProcessPoolExecutor

import click
import numpy as np
from threadpoolctl import threadpool_limits


def script(description):
    """The command group of a benchmark script. Its commands hide the warnings of dpoly and of the peers."""
    return click.Group(help=description, callback=lambda: warnings.simplefilter("ignore"))


def only_option(methods):
    """The option --only. The command receives `methods`, the names to run, which are all of them by default."""
    return click.option(
        "--only",
        "methods",
        type=click.Choice(list(methods)),
        multiple=True,
        default=list(methods),
        help="Run this method alone. Repeat the option for several methods.",
    )


tuning_option = click.option(
    "--tuning", is_flag=True, help="Score on a split of the training rows, and never read the test rows."
)
# The command receives a new folder under the argument SCRATCH, which is removed when the command ends.
scratch_argument = click.argument(
    "scratch",
    callback=lambda context, _, place: context.with_resource(tempfile.TemporaryDirectory(dir=place)),
)


def timed(function, *arguments, clock=time.perf_counter, **options):
    """The result of a call, and the seconds that it took."""
    start = clock()
    return function(*arguments, **options), clock() - start


def median_seconds(function, runs=9):
    """The median time of `runs` calls, after one more call that warms the caches."""
    return np.median(timeit.repeat(function, number=1, repeat=runs + 1)[1:])


def grid(**values):
    """Every combination of the given settings, each as a dictionary."""
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def _on_one_thread(function, arguments):
    # `threadpool_limits` reaches only the libraries that are already loaded. A peer that is imported later reads this.
    os.environ["OMP_NUM_THREADS"] = "1"
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        return function(*arguments)


def on_each_core(function, calls):
    """Yield the function's result for each tuple of arguments. Each call has one thread, and one runs on each core."""
    with ProcessPoolExecutor() as pool:
        yield from pool.map(_on_one_thread, itertools.repeat(function), calls)


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_headings(*headings):
    print_row(*headings)
    print_row(*["---"] * len(headings))
