"""Programs that some tests need. Without one a test is skipped, except in CI, where it fails."""

import os
import shutil

import pytest

from tests.support.internals import kernel


def strict():
    return os.environ.get("BATCHWIRE_REQUIRE_TOOLS") == "1"


def tool(name):
    if path := shutil.which(name):
        return path
    return (pytest.fail if strict() else pytest.skip)(f"{name} is not on PATH")


needs_kernel = pytest.mark.skipif(not (kernel.native or strict()), reason="the kernel was not compiled")
