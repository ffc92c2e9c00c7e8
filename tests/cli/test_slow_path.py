"""An install that lacks any compiled module says so, with the cure. It is the server's that counts."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from batchwire import Dataset, Loader, __version__, ops
from tests.cli.commands import json_of
from tests.support.internals import compiled
from tests.support.tables import write
from tests.support.user_code import jitter

JPEG, FLAC = "ops.image._jpeg_box", "ops.media._flac"
needs_every_module = pytest.mark.skipif(bool(compiled.slow_path()), reason="this install lacks some")


def lacking(*missing):
    """The `batchwire` command of an install in which just these modules failed to build."""
    names = [f"batchwire_server.{name}" for name in missing]
    code = f"import sys; sys.modules |= dict.fromkeys({names}); import batchwire_server.cli as c; c.main()"
    return sys.executable, "-c", code


def version_of(command, **env):
    output = subprocess.check_output([*command, "--version"], env=os.environ | env, text=True)
    first, *rest = output.splitlines()
    assert first == f"batchwire {__version__}"
    return " ".join(rest)


def test_every_module_that_the_install_builds_is_looked_for():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    built = {module["name"] for module in project["tool"]["setuptools"]["ext-modules"]}
    assert built == {f"batchwire_server.{name}" for name in compiled.MODULES}


@needs_every_module
def test_the_version_names_what_is_missing_and_only_the_cure_that_it_needs():
    assert version_of(lacking()) == ""
    no_headers, no_compiler = version_of(lacking(JPEG)), version_of(lacking(*compiled.MODULES))
    assert "JPEG" in no_headers and "libjpeg-dev" in no_headers and "compiler" not in no_headers
    for words in *compiled.MODULES.values(), "slow path", "make wheels", "a C compiler", "libjpeg-dev":
        assert words in no_compiler
    assert "BATCHWIRE_NO_KERNEL=1" in version_of(lacking(), BATCHWIRE_NO_KERNEL="1")


@needs_every_module
def test_the_advice_tells_of_the_servers_install(server, serve, tmp_path):
    data = write(tmp_path / "a.parquet", {"data": np.arange(100.0)})
    slow = serve(command=lacking(FLAC)).address

    def advice(data, server):
        with Loader(data, 50, server=server) as loader:
            assert len(list(loader)) == 2
        return loader.stats()["advice"]

    assert "slow path" not in advice(data, server)
    for said in (
        advice(data, slow),
        advice(Dataset(data, ops=[ops.Map(jitter, workers=1)]), slow),
        json_of("bench", data, "--seconds", 0, "--server", slow)["advice"],
    ):
        assert said.count("slow path") == 1 and "FLAC" in said and "a C compiler" in said
        assert "JPEG" not in said
