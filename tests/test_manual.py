"""Runs each page's Python blocks, in order and as one script, in a fresh copy of the sample folder.

A block after the line `<!-- not run -->` is left out, and a shell block after `<!-- run -->` runs in its
place among the others. A traceback's line numbers are the page's.
"""

import contextlib
import os
import re
import shlex
import shutil
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.sample_folder import write_sample_folder
from tests.support.servers import ServerProcess
from tests.support.warm_python import WarmPython

ROOT = Path(__file__).parents[1]
RUN_ELSEWHERE = {"tutorial", "extending"}  # by tests/pytorch/test_tutorial.py and tests/extensions
BLOCK = re.compile(r"^(?: *<!-- (not run|run) -->\n+)? *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
ADDRESS = "127.0.0.1:7420"
NEEDS_A_FRAMEWORK = re.compile(
    r"^ *(import|from) (torch|jax|transformers|trl|lightning|accelerate|batchwire\.hf)\b"
    r"|output=\"(torch|jax)\"|\.to_torch\(",
    re.MULTILINE,
)
PRELOADED = {"torch": "torch", "transformers": "transformers.trainer"}
"""The module that is imported beforehand, once for all the pages, if a page's code has this word."""


def script_of(page):
    text, script = page.read_text(), ""
    for block in BLOCK.finditer(text):
        mark, language, code = block[1], block[2], textwrap.dedent(block[3])
        if (language, mark) == ("sh", "run"):
            code = f"__import__('subprocess').run(['sh', '-ec', {code!r}], check=True)\n"
        elif language != "python" or mark == "not run":
            continue
        script += "\n" * (text.count("\n", 0, block.start(3)) - script.count("\n")) + code
    return script


def pages_with_code():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]:
        if page.stem not in RUN_ELSEWHERE and (script := script_of(page)):
            marks = [pytest.mark.slow] if NEEDS_A_FRAMEWORK.search(script) else []
            yield pytest.param(page, id=page.name, marks=marks)


@pytest.fixture(scope="module")
def sample_folder(tmp_path_factory):
    return write_sample_folder(tmp_path_factory.mktemp("sample"))


@pytest.fixture(scope="module")
def python():
    first = {"PATH": Path(sys.executable).parent, "PYTHONPATH": ROOT / "tests/support/loopback_only"}
    paths = {name: f"{path}:{os.environ.get(name, '')}".rstrip(":") for name, path in first.items()}
    with WarmPython(paths | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}) as warm:
        yield warm


@contextlib.contextmanager
def server_of(page):
    """The server that the page's `batchwire serve` line starts, or else one that names `data` as `train`."""
    line = re.search(rf"^batchwire serve (.*) --listen {ADDRESS}$", page.read_text(), re.MULTILINE)
    with ServerProcess(*shlex.split(line[1] if line else "train=data --allow .")) as server:
        yield server


@pytest.mark.parametrize("page", list(pages_with_code()))
def test_the_code_runs(page, sample_folder, python, tmp_path, monkeypatch, hub):
    script, saved = script_of(page), tmp_path / "work/page.py"
    framework = NEEDS_A_FRAMEWORK.search(script)
    if framework and not find_spec("torch"):
        pytest.skip("the test-slow extra is not installed")
    monkeypatch.chdir(shutil.copytree(sample_folder, saved.parent))

    with contextlib.ExitStack() as servers:
        if ADDRESS in script:  # a free port stands for the page's
            script = script.replace(ADDRESS, servers.enter_context(server_of(page)).address)
        assert not re.search(r":7420\b", script), f"Code that runs may call only the server at {ADDRESS}"
        saved.write_text(script)
        heavy = [module for word, module in PRELOADED.items() if framework and word in script]
        code, stderr = python.run(saved, ["numpy", "pyarrow", *heavy])
    if code:
        pytest.fail(stderr.replace(str(saved), str(page)), pytrace=False)
