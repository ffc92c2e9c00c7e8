"""Follows docs/tutorial.md as a reader would: saves each script, runs each command, and checks its output."""

import contextlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import BATCHWIRE, ServerProcess
from tests.support.torchrun import torchrun

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
ADDRESS = "127.0.0.1:7420"
PROGRAMS = {"python": sys.executable, "batchwire": BATCHWIRE}


class Terminal:
    """Runs the page's commands. Its server takes a free port, which stands for the page's."""

    def __init__(self, monkeypatch, servers):
        self._monkeypatch, self._servers, self._address = monkeypatch, servers, ADDRESS

    def run(self, command):
        match shlex.split(command):
            case ["export", assignment]:
                self._monkeypatch.setenv(*assignment.replace(ADDRESS, self._address).split("="))
                return ""
            case ["batchwire", "serve", *arguments, "--listen", address] if address == ADDRESS:
                # ServerProcess requires this line, and reads the address from it.
                self._address = self._servers.enter_context(ServerProcess(*arguments)).address
                return f"listening on {ADDRESS}\n"
            case ["torchrun", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", script]:
                return torchrun(script)
            case [program, *arguments]:
                words = [PROGRAMS.get(program, program), *arguments]
                done = subprocess.run(words, capture_output=True, text=True)
                assert (done.returncode, done.stderr) == (0, ""), command
                return done.stdout


def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")  # `inspect` fits its output to the terminal
    printed = {}
    with contextlib.ExitStack() as servers:
        terminal = Terminal(monkeypatch, servers)
        for language, block in re.findall(
            r"^```(\w*)\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE
        ):
            if language == "python":
                Path(block.splitlines()[0].removeprefix("# ")).write_text(block)
                continue
            assert language == "console" and block.startswith("$ "), f"Nothing runs this block:\n{block}"
            for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                command, _, shown = entry.partition("\n")
                printed[command.split()[-1]] = terminal.run(command)
                assert printed[command.split()[-1]] == shown, command

    assert {script.name for script in tmp_path.glob("*.py")} <= printed.keys()
    assert printed["resume.py"].splitlines() == printed["train.py"].splitlines()[-3:]
