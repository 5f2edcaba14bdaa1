"""The layout and wording of `--help`, and shell completion."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import click
import pytest
from click.shell_completion import ShellComplete
from click.testing import CliRunner

from dpoly.cli import main
from dpoly.cli.declare import SectionedOption, Topic
from dpoly.options import Section

each_command = pytest.mark.parametrize("command", main.commands.values(), ids=main.commands)
# The line that a user puts in each shell's start-up file.
START_UP = {
    "bash": 'eval "$(_DPOLY_COMPLETE=bash_source dpoly)"',
    "zsh": 'eval "$(_DPOLY_COMPLETE=zsh_source dpoly)"',
    "fish": "_DPOLY_COMPLETE=fish_source dpoly | source",
}


def help_of(*words):
    result = CliRunner().invoke(main, [*words, "--help"])
    assert result.exit_code == 0
    return result.output


def headings(text):
    return re.findall(r"^(\S.*):$", text, re.MULTILINE)


def options_of(command):
    return [each for each in command.params if isinstance(each, click.Option)]


def completions(line):
    """The words that click offers for the last word of the line. A request for paths is <file> or <dir>."""
    *words, incomplete = line.split(" ")
    found = ShellComplete(main, {}, "dpoly", "_DPOLY_COMPLETE").get_completions(words, incomplete)
    return [each.value if each.type == "plain" else f"<{each.type}>" for each in found]


def test_every_command_is_listed_once_and_the_main_ones_come_first():
    text = help_of()
    assert headings(text) == [*(topic.value for topic in Topic), "Options"]
    listed = re.findall(r"^  ([a-z]+)  +[A-Z]", text, re.MULTILINE)
    assert listed[:2] == ["train", "predict"] and sorted(listed) == sorted(main.commands)


@each_command
def test_every_option_is_listed_once_under_its_heading(command):
    text = help_of(command.name)
    assert all(isinstance(each, SectionedOption) for each in options_of(command))
    used = [section for section in Section if any(each.section is section for each in options_of(command))]
    assert used[0] is Section.COMMON and headings(text)[:-1] == [section.value for section in used]
    for section in used:
        block = text.split(f"\n{section.value}:\n")[1].split("\n\n")[0]
        listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", block, re.MULTILINE)
        declared = [max(each.opts, key=len) for each in options_of(command) if each.section is section]
        assert [flag for flag in listed if flag != "--help"] == declared
        assert len(declared) <= 15


@each_command
def test_help_texts_are_sentences(command):
    for text in (command.help, *(each.help for each in options_of(command))):
        assert re.fullmatch(r"[A-Z]\S*( +\S+){3,}\.( \[default: .+\])?", " ".join(text.split())), text


@each_command
def test_help_ends_with_examples_that_parse(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scenes").mkdir()
    assert help_of(command.name).endswith(f"  {command.examples[-1]}\n")
    for example in command.examples:
        program, name, *arguments = shlex.split(example)
        assert (program, name) == ("dpoly", command.name)
        command.make_context(name, arguments)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("e", ["evaluate", "explain", "export"]),
        ("train --neu", ["--neurons"]),
        ("train --neurons ", ["auto"]),
        ("train --solver c", ["corrective"]),
        ("train --loss sq", ["squared_hinge", "squared"]),
        ("train --class-weight ", ["balanced"]),
        ("train --target ", []),
        ("train a.csv --quantile x --bands y --alpha z ", ["<file>"]),
        ("train a.csv --checkpoint ", ["<dir>"]),
        ("predict model data -o ", ["<file>"]),
        ("import --separator t", ["tab"]),
        ("reproduce s", ["sigmoid"]),
    ],
)
def test_completion(line, expected):
    assert completions(line) == expected


@each_command
def test_every_path_is_completed(command):
    context = click.Context(command)
    for each in command.params:
        is_path = re.match(r"(MODEL|DATA|STORE|FILE|DIR|FOLDER|OUT)\b", each.metavar or "")
        if is_path or isinstance(each, click.Argument) and not isinstance(each.type, click.Choice):
            assert [item.type for item in each.shell_complete(context, "")] in (["file"], ["dir"]), each.name


def test_urls_and_globs_are_passed_on_as_typed():
    arguments = ["s3://bucket/a*.csv", "-o", "memory://m", "--checkpoint", "memory://c/"]
    given = main.commands["train"].make_context("train", list(arguments)).params
    assert [*given["data"], given["output"], given["checkpoint"]] == arguments[::2]


@pytest.fixture
def shell(tmp_path):
    """A function that runs a script after a shell's start-up line, with a `dpoly` that cannot import NumPy."""
    program = tmp_path / "bin/dpoly"
    program.parent.mkdir()
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['numpy', 'dask', 'pyarrow', 'rich'])); "
        "from dpoly.cli import main; main(prog_name='dpoly')"
    )
    program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", code])} "$@"\n')
    program.chmod(0o755)
    (tmp_path / "rows.zarr").mkdir()
    (tmp_path / "rows.csv").touch()
    environment = {
        "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(sys.path),
        "HOME": str(tmp_path),
    }

    def run(name, script, before=""):
        if not shutil.which(name):
            pytest.skip(f"{name} is not installed.")
        command = [name, "-c", "\n".join([before, START_UP[name], script])]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [line.partition("\t")[0] for line in done.stdout.splitlines()]

    return run


def test_bash_completes(shell):
    script = (
        'COMP_WORDS=(dpoly train --solver g); COMP_CWORD=3; _dpoly_completion dpoly; echo "${COMPREPLY[@]}"'
    )
    assert shell("bash", script) == ["greedy"]


def test_zsh_completes(shell):
    # zsh's completion functions work only at a prompt, so stand-ins print what they are asked to offer.
    stand_ins = "compdef() { :; }; compadd() { print -l $completions; }; _path_files() { print paths $1; }"
    script = (
        "words=(dpoly train --solver g); CURRENT=4; _dpoly_completion; words=(dpoly train --checkpoint r)"
    )
    assert shell("zsh", f"{script}; _dpoly_completion", stand_ins) == ["greedy", "paths -/"]


def test_fish_completes(shell):
    lines = "dpoly pr", "dpoly train --dry", "dpoly train ro", "dpoly train --checkpoint ro"
    found = shell("fish", "\n".join(f"complete -C '{line}'" for line in lines))
    assert found == ["predict", "--dry-run", "rows.csv", "rows.zarr/", "rows.zarr/"]
