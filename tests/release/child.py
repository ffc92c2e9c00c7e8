"""The main program of a process that runs a release: `python -m tests.release.child SITE [batchwire ...]`.

With a command line it runs the release's own command. With none it answers `Release.call`.
"""

import os
import pickle
import runpy
import sys
import traceback
import warnings
from pathlib import Path

import batchwire  # noqa: F401 (imported to see where it comes from)
import batchwire_server  # noqa: F401


def check_imports(folder):
    """An editable install supplies, from its own tree, any module that the version in `folder` lacks."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("batchwire", "batchwire_server") and getattr(module, "__file__", None):
            assert Path(module.__file__).is_relative_to(folder), f"{name} came from {module.__file__}"


def answer_calls(site):
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing printed lands among the answers
    warnings.simplefilter("ignore")
    while sys.stdin.buffer.peek(1):
        function, arguments, options = pickle.load(sys.stdin.buffer)
        try:
            answer = function(*arguments, **options), None
            check_imports(site)
        except Exception:
            answer = None, traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    site, *command = sys.argv[1:]
    check_imports(site)
    if command:
        sys.argv = command
        runpy.run_path(f"{site}/bin/batchwire", run_name="__main__")
    else:
        answer_calls(site)
