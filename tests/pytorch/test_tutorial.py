"""Follows docs/tutorial.md as a reader would: saves each script, runs each command, and checks its output."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import BATCHWIRE
from tests.support.torchrun import torchrun

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
PROGRAMS = {"python": sys.executable, "batchwire": BATCHWIRE}


def run(command):
    match shlex.split(command):
        case ["torchrun", "--nproc-per-node", ranks, "--master-addr", "127.0.0.1", script]:
            return torchrun(f"--nproc-per-node={ranks}", script)
        case [program, *arguments]:
            done = subprocess.run([PROGRAMS[program], *arguments], capture_output=True, text=True)
            assert (done.returncode, done.stderr) == (0, ""), command
            return done.stdout


def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")  # `inspect` fits its output to the terminal
    printed = {}
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            Path(block.splitlines()[0].removeprefix("# ")).write_text(block)
            continue
        assert language == "console" and block.startswith("$ "), f"Nothing runs this block:\n{block}"
        for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, _, shown = entry.partition("\n")
            printed[command] = run(command)
            start, cut, _ = shown.partition("\n...\n")  # the page may show only the first lines
            assert printed[command].startswith(start) if cut else printed[command] == shown, command

    assert {script.name for script in tmp_path.glob("*.py")} <= {command.split()[-1] for command in printed}
    unbroken, resumed = (output.splitlines() for command, output in printed.items() if "torchrun" in command)
    assert resumed == unbroken[-3:]
