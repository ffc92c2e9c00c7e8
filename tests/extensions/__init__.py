"""A toy wrapper, format, store and order, each added from outside the source tree. docs/extending.md shows
them."""

import sys


def serving_with(*modules):
    """The `batchwire` command, with these modules imported first."""
    imports = "".join(f"import {module}; " for module in modules)
    program = f"{imports}from batchwire_server.cli import main; raise SystemExit(main())"
    return [sys.executable, "-c", program]


EXTENDED = serving_with(*(f"{__name__}.{name}" for name in ("lines", "box")))
