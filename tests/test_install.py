"""The base install from git runs the first example outside the checkout, and tells of any slow path.

scripts/test_versions.sh does the like for the wheel.
"""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.tools import tool

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[1]

EXAMPLE = """
import batchwire
from batchwire import Loader

labels = [batch["label"] for batch in Loader("data/*.parquet", 256, shuffle=True)]
assert labels[0].shape == (256,) and sorted(n for some in labels for n in some) == list(range(1000))
for source in "s3://bucket/key.npy", batchwire.Dataset("data", ops=[batchwire.ops.Image("file")]):
    try:
        len(Loader(source))
    except batchwire.Error as error:
        print(error)

print(batchwire.__file__)
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A copy of the sources as a git repository of its own, so that building leaves the checkout alone."""
    copy = tmp_path_factory.mktemp("repository")
    for name in "client", "server":
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, copy)
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
    ):
        run("git", *words, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.mark.parametrize("compiler", ["cc", "false"], ids=["with a compiler", "with none"])
def test_the_base_install_runs_the_first_example(repository, venv, tmp_path, compiler):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"CC": tool(compiler)}
    run(venv / "pip", "uninstall", "-y", "batchwire")
    run(
        venv / "pip",
        "install",
        "--no-cache-dir",
        "-c",
        ROOT / "constraints.txt",
        f"git+file://localhost{repository}",
        env=env,
        cwd=tmp_path,
    )

    (tmp_path / "data").mkdir()
    pq.write_table(
        pa.table({"label": np.arange(1000), "file": [b""] * 1000}), tmp_path / "data" / "0.parquet"
    )
    output = run(venv / "python", "-c", EXAMPLE, cwd=tmp_path, env=env)
    assert re.findall(r"batchwire\[(\w+)\]", output) == ["s3", "image"]
    assert str(venv.parent) in output
    version = run(venv / "batchwire", "--version", cwd=tmp_path, env=env)
    assert ("a C compiler" in version) == (compiler == "false")
    assert "OK" in run(venv / "batchwire", "demo", cwd=tmp_path, env=env)


def test_every_c_file_is_built_by_the_install():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["ext-modules"]
    assert {ROOT / source for module in listed for source in module["sources"]} == {
        *ROOT.glob("server/**/*.c")
    }
