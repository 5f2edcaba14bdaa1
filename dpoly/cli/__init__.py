"""The command line. Commands import what they need when they run, so that --help answers at once."""

import click

from dpoly import __version__
from dpoly.cli import apply, demo, detect, export, importing, inspect, pedestrians, reproduce, train, vca
from dpoly.cli.common import Commands


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="dpoly")
def main() -> None:
    """Train polynomial networks on data chunked in zarr, on a dask cluster."""


for command in (
    demo.demo,
    importing.import_files,
    pedestrians.pedestrians,
    train.train,
    apply.predict,
    apply.evaluate,
    apply.explain,
    detect.detect,
    inspect.inspect,
    export.export,
    vca.vca,
    reproduce.reproduce,
):
    main.add_command(command)
