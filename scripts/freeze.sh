#!/bin/sh
# Rewrites constraints.txt from a fresh install of every extra, and of build_wheel.sh's tools.
set -eu
cd "$(dirname "$0")/.."
venv=$(mktemp -d)
trap 'rm -rf "$venv"' EXIT
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install -q ".[test-slow,lint,bench]" auditwheel build patchelf
{
    echo "# The versions that the project is tested with. Written by \`make constraints\`."
    "$venv/bin/pip" list --format=freeze --exclude batchwire --exclude pip --exclude setuptools | sed 's/+.*//'
} > constraints.txt
