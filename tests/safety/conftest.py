import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from netrun.cli import main


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli():
    return lambda *words: CliRunner().invoke(main, words, catch_exceptions=False)


@pytest.fixture
def start():
    """Start Python with these arguments. Whatever still runs at the test's end is killed."""
    children = []

    def start(*arguments, **environment):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [sys.executable, *arguments]
        children.append(subprocess.Popen(command, env=os.environ | environment, **pipes))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()
