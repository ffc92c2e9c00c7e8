#!/bin/sh
# Writes the Python for proto/ under the folder given (default: client).
#
# Generated code needs a protobuf at least as new as its protoc, so this one is as old as pyproject.toml's floor.
# It cannot be installed beside the newer protobuf that the tests use, so it has a folder of its own.
set -eu
cd "$(dirname "$0")/.."
out=${1:-client}
python=${PYTHON:-python}
version=1.71.0
protoc=.venv/grpcio-tools-$version
[ -d "$protoc" ] || "$python" -m pip install -q --no-deps --target "$protoc" "grpcio-tools==$version"
PYTHONPATH=$protoc "$python" -m grpc_tools.protoc -I proto --python_out="$out" --pyi_out="$out" proto/batchwire/v1/*.proto
