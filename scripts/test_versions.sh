#!/usr/bin/env bash
# Runs the client, transport, fork and JPEG tests against the wheel of `make wheels`, in environments of their own:
#   lowest   this Python, with each dependency at the floor that pyproject.toml gives it
#   newest   the newest Python on conda-forge for which the dependencies have wheels, with their newest versions
# Usage: scripts/test_versions.sh [lowest] [newest]. Further tests can be named in $TESTS.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
export AWS_EC2_METADATA_DISABLED=true

tests=${TESTS:-"tests/loader/test_golden.py tests/output/test_options.py tests/output/test_types.py
    tests/service/test_tls.py tests/service/test_direct.py tests/safety/test_forks.py tests/python/test_any_server.py
    tests/ops/test_image.py::test_decoding_part_of_a_jpeg_changes_no_pixel_and_no_verdict"}
test_tools="cryptography hypothesis psutil pytest pytest-timeout pytest-xdist"

floors() {
    "$python" - <<'PYTHON'
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
extras = [project["optional-dependencies"][name] for name in "s3 gcs azure http image audio delta text zstd server".split()]
for requirement in sum(extras, project["dependencies"]):
    if ">=" in requirement:
        print(requirement.replace(">=", "=="))
PYTHON
}

install() {
    # shellcheck disable=SC2086
    "$python" -m pip --python "$1/bin/python" install -q --no-compile --only-binary :all: "${@:2}" "$wheel" $test_tools
}

lowest() {
    "$python" -m venv --without-pip "$work/lowest"
    floors >"$work/floors.txt"
    install "$work/lowest" -c "$work/floors.txt" "$wheel[server]"
    demo "$work/lowest"
}

newest() {
    local below=4
    for _ in 1 2 3; do
        rm -rf "$work/newest"
        micromamba create -q -y -p "$work/newest" -c conda-forge "python<$below" python-gil pip
        python=$work/newest/bin/python install "$work/newest" "$wheel[server]" && return
        below=$("$work/newest/bin/python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
        echo "Some dependency has no wheel for Python $below, so the one before it is next."
    done
    return 1
}

# As a user with no compiler would run it: outside the checkout, with nothing but the install on the PATH.
demo() (
    cd "$work"
    PATH=$1/bin
    version=$(batchwire --version)
    [[ $version != *"slow path"* ]] || { echo "$version"; exit 1; }
    batchwire demo
)

wheel=$(PYTHON=$python scripts/build_wheel.sh "$work")

for which in ${*:-lowest newest}; do
    "$which"
    echo "$which: $("$work/$which/bin/python" --version)"
    # shellcheck disable=SC2086
    "$work/$which/bin/python" -m pytest -q -n "${JOBS:-2}" --dist loadfile -m "not slow" -p no:cacheprovider $tests
done
