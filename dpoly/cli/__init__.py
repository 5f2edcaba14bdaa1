"""The command line.

Each command imports the heavy libraries only when it runs, so that --help and shell completion answer at once.
"""

import click

from dpoly import __version__
from dpoly.cli import apply, demo, detect, export, importing, inspect, pedestrians, reproduce, train, vca
from dpoly.cli.common import Commands


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="dpoly")
def main() -> None:
    """Train polynomial networks on tables, arrays or images, on one machine or on a dask cluster.

    Start with `dpoly demo`, or with `dpoly train table.csv --target label -o model.dpoly`. Each command lists
    its options and gives examples under `dpoly COMMAND --help`.
    """


# Within a topic, `dpoly --help` lists the commands in this order.
for command in (
    train.train,
    apply.predict,
    apply.evaluate,
    importing.import_files,
    demo.demo,
    inspect.inspect,
    apply.explain,
    export.export,
    pedestrians.pedestrians,
    detect.detect,
    vca.vca,
    reproduce.reproduce,
):
    main.add_command(command)
