"""Runs scripts in forks of one Python process, so that they pay for heavy imports only once."""

import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile


class WarmPython:
    def __init__(self, env):
        """`env` adds variables, for the imports and for every script."""
        self._env = env
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            env=os.environ | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, script, modules):
        """Runs it in its folder, with `modules` imported beforehand. Returns its exit code and its stderr."""
        with tempfile.NamedTemporaryFile("r") as errors:
            request = [str(script), modules, os.environ | self._env, errors.name]
            print(json.dumps(request), file=self._process.stdin, flush=True)
            return int(self._process.stdout.readline()), errors.read()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        os.killpg(self._process.pid, signal.SIGKILL)  # with any script that has hung
        self._process.communicate()


def _serve():
    for line in sys.stdin:
        script, modules, env, errors = json.loads(line)
        for name in modules:
            importlib.import_module(name)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        for descriptor, path in enumerate([os.devnull, os.devnull, errors]):
            os.dup2(os.open(path, os.O_RDWR), descriptor)
        os.environ.update(env)
        os.chdir(os.path.dirname(script))
        sys.path.insert(0, os.getcwd())
        runpy.run_path(script, run_name="__main__")
        return  # and exit as the script would


if __name__ == "__main__":
    _serve()
