"""MkDocs hooks that add the repository's top-level pages, and the commands' help, to the site."""

from pathlib import Path

from click.testing import CliRunner
from mkdocs.structure.files import File

from dpoly.cli import main

ROOT = Path(__file__).parents[1]
TOP_LEVEL_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
}
HELP_MARKER = "<!-- The help of each command is inserted here when the site is built. -->"


def on_files(files, config):
    for name, page in TOP_LEVEL_PAGES.items():
        # In the site these pages lie inside the docs folder, so their links lose that prefix.
        text = (ROOT / name).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))


def help_section(*command):
    printed = CliRunner().invoke(main, [*command, "--help"], prog_name="dpoly", terminal_width=96).output
    return f"## {' '.join(['dpoly', *command])}\n\n```text\n{printed}```\n\n"


def on_page_markdown(markdown, **_):
    if HELP_MARKER not in markdown:
        return markdown
    return markdown.replace(HELP_MARKER, help_section() + "".join(map(help_section, main.commands)))
