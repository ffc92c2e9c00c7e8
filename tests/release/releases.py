"""The releases whose programs and stored files the working tree must serve, and how to run one beside it."""

import io
import os
import pickle
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.servers import BATCHWIRE, ServerProcess
from tests.support.tools import strict

ROOT = Path(__file__).parents[2]
RELEASES = (Path(__file__).with_name("releases.txt")).read_text().split()
"""Their commits, oldest first."""
latest_release = pytest.mark.parametrize("release", RELEASES[-1:], indirect=True, ids=["latest"])


class WorkingTree:
    """The code under test, with the same methods as a `Release`."""

    def call(self, function, *arguments, **options):
        return function(*arguments, **options)

    def serve(self, *arguments, **options):
        return ServerProcess(*arguments, **options)

    def command(self, *words):
        return _run(BATCHWIRE, *words)


class Release:
    """One release, installed from git's history into `folder`. It only ever runs in other processes."""

    def __init__(self, commit, folder):
        site = _install(commit, folder)
        self._env = {"PYTHONPATH": str(site)}
        self._python = [sys.executable, "-m", "tests.release.child", str(site)]
        self._child = subprocess.Popen(
            self._python, cwd=ROOT, env=os.environ | self._env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def call(self, function, *arguments, **options):
        """Calls a module's function where `batchwire` is the release. Pass and return no object of ours."""
        pickle.dump((function, arguments, options), self._child.stdin)
        self._child.stdin.flush()
        result, failure = pickle.load(self._child.stdout)
        assert not failure, f"In the release:\n{failure}"
        return result

    def serve(self, *arguments, **options):
        prefix = ["env", "-C", ROOT, *self._python]
        return ServerProcess(*arguments, prefix=prefix, env=self._env | options.pop("env", {}), **options)

    def command(self, *words):
        return _run(*self._python, "batchwire", *words, cwd=ROOT, env=os.environ | self._env)

    def close(self):
        self._child.kill()
        self._child.communicate()


def _install(commit, folder):
    if _run("git", "cat-file", "-e", f"{commit}^{{commit}}", cwd=ROOT).returncode:
        (pytest.fail if strict() else pytest.skip)(f"This clone lacks commit {commit}. Fetch the history.")
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder / "source", filter="data")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder / "site"]
    result = _run(*pip, folder / "source", env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return folder / "site"


def _run(*words, **options):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=150, **options)
