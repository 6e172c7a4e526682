"""The top-level command: its help, its suggestions, its lazy imports and shell completion."""

import json
import re
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from netrun.cli import commands, main
from netrun.cli.output import print_json


def every_command():
    for section in commands.by_section().values():
        for name, command in section.items():
            yield name
            yield from (f"{name} {inner}" for inner in getattr(command, "commands", ()))


@pytest.mark.parametrize("name", [*every_command()])
def test_each_command_is_listed_and_its_help_has_an_example(project, name):
    assert f"\n  {name.split()[0]}  " in project.run("--help").stdout
    assert re.search(rf"Example.*netrun {name}", project.run(f"{name} --help").stdout, re.DOTALL)


@pytest.mark.parametrize(
    ("word", "hint"),
    [
        ("sumary", "`summary`"),
        ("TRAIN", "`train`"),
        ("convert_images", "`convert_imageset`"),
        ("net.prototxt", "`train net.prototxt`"),
    ],
)
def test_an_unknown_command_gets_a_suggestion(project, word, hint):
    assert f"did you mean {hint}?" in project.run(word, status=2).stderr


def test_a_command_imports_no_other(project):
    script = """import sys
from netrun.cli import main
main(["--minloglevel", "1", "time", "--help"], standalone_mode=False)
print(*sys.modules, file=sys.stderr)"""
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    modules = {f"netrun.cli.{name}" for names in commands.SECTIONS.values() for name in names}
    assert modules.intersection(loaded.split()) == {"netrun.cli.time"}


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("netrun su", "plain,summary"),
        ("netrun data get f", "plain,fashion-mnist"),
        ("netrun summary net.prototxt --ph", "plain,--phase"),
        ("netrun summary --data ", "file,"),
        ("netrun init --from res", "plain,resnet"),
    ],
)
def test_the_shell_is_offered_completions(line, offered):
    words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    env = {"_NETRUN_COMPLETE": "bash_complete", **words}
    assert CliRunner().invoke(main, prog_name="netrun", env=env).stdout.split() == [offered]


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_the_completion_script_calls_the_program(project, shell):
    assert f"_NETRUN_COMPLETE={shell}_complete" in project.run(f"completion {shell}").stdout


def test_json_has_no_nan():
    command = click.command()(lambda: print_json({"loss": [float("nan"), -float("inf"), 1.5]}))
    assert json.loads(CliRunner().invoke(command).stdout) == {"loss": [None, None, 1.5]}
