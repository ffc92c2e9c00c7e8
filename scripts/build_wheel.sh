#!/usr/bin/env bash
# Builds one manylinux wheel for this processor and every Python from 3.11 on, with all the compiled modules
# and libjpeg-turbo inside. It needs Linux, gcc, Python's headers, git and micromamba, but no container.
#
#   scripts/build_wheel.sh [FOLDER]    (default: dist)
set -euo pipefail
out=$(realpath -m "${1:-$(dirname "$0")/../dist}")
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

for program in "${CC:-gcc}" git micromamba; do
    command -v "${program%% *}" >/dev/null || { echo "Building the wheel needs $program on the PATH." >&2; exit 1; }
done
quietly() { "$@" >>"$work/log" 2>&1 || { cat "$work/log" >&2; exit 1; }; }

python=$work/tools/bin/python
"${PYTHON:-python3}" -m venv --without-pip "$work/tools"
quietly "${PYTHON:-python3}" -m pip --python "$python" install --no-compile -c constraints.txt \
    auditwheel build patchelf setuptools

# RHEL 8 has glibc 2.28. With the headers of 2.17, native.c would silently lose its reads that do not wait.
glibc=2.28
libjpeg_turbo=3.2.0
machine=$(uname -m)
policy=manylinux_${glibc/./_}_$machine

# Linking against an old C library is what lets the wheel run on hosts that are older than this one.
quietly micromamba create -q -y -p "$work/libraries" -c conda-forge \
    "sysroot_linux-${machine/x86_/}=$glibc" "libjpeg-turbo=$libjpeg_turbo"
sysroot=$work/libraries/$machine-conda-linux-gnu/sysroot
grep -q "define WITH_SIMD" "$work/libraries/include/jconfig.h" ||
    { echo "This libjpeg-turbo was built without SIMD." >&2; exit 1; }

# From a copy, so that nothing that was built in the checkout gets in.
mkdir "$work/source"
git ls-files -z client server pyproject.toml README.md LICENSE | xargs -0 cp --parents -t "$work/source"
# setuptools puts each LICENSE* into the wheel.
{
    echo "This wheel holds libjpeg-turbo $libjpeg_turbo, in batchwire.libs. Its licences follow."
    echo "This software is based in part on the work of the Independent JPEG Group."
    echo
    cat "$work/libraries/share/doc/libjpeg-turbo/"{LICENSE.md,README.ijg}
} >"$work/source/LICENSE.libjpeg-turbo"

# -B puts the old library ahead of the host's, which Debian's gcc finds whatever the sysroot.
# Debian's own Python keeps pyconfig.h under /usr/include, which is therefore searched last.
compiler="${CC:-gcc} --sysroot=$sysroot -B$sysroot/usr/lib64"
# LDSHARED replaces Python's own command, which would leave this host's folders in each module's search path.
CC=$compiler CPPFLAGS="-I$work/libraries/include -idirafter /usr/include -g0" \
    LDSHARED="$compiler -shared -L$work/libraries/lib" \
    quietly "$python" -m build --no-isolation --outdir "$work/built" "$work/source"
PATH=$work/tools/bin:$PATH LD_LIBRARY_PATH=$work/libraries/lib \
    quietly auditwheel repair --plat "$policy" --only-plat -w "$work/repaired" "$work"/built/*.whl
wheel=$(echo "$work"/repaired/*.whl)

# A module that fails to build is no error to setuptools. Each must load with only what the wheel holds.
rm -r "$work/libraries"
"$python" -m zipfile -e "$wheel" "$work/unpacked"
"$python" - "$work/unpacked" <<'PYTHON' || { grep -E -A3 "error:|failed" "$work/log" >&2; exit 1; }
import ctypes
import sys
import tomllib
from pathlib import Path

unpacked = Path(sys.argv[1])
for module in tomllib.loads(Path("pyproject.toml").read_text())["tool"]["setuptools"]["ext-modules"]:
    try:
        ctypes.CDLL(str(unpacked / f"{module['name'].replace('.', '/')}.abi3.so"))
    except OSError as error:
        sys.exit(f"The wheel lacks a working {module['name']}: {error}")
if f"{unpacked.resolve()}/batchwire.libs/libjpeg-" not in Path("/proc/self/maps").read_text():
    sys.exit("The wheel does not load a libjpeg-turbo of its own.")
PYTHON

mkdir -p "$out"
mv "$wheel" "$out"
echo "$out/$(basename "$wheel")"
