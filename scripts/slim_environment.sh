#!/usr/bin/env bash
# Takes what the server never loads out of a virtual environment. The Dockerfile runs this.
#
#   scripts/slim_environment.sh FOLDER
set -euo pipefail
environment=${1:?name the virtual environment}

# The base image's pip serves images that are built on this one.
"$environment/bin/pip" uninstall --quiet --yes setuptools pip
printf '#!/bin/sh\nexec %s -m pip --python %s/bin/python "$@"\n' "$(command -v python)" "$environment" \
    >"$environment/bin/pip"
chmod +x "$environment/bin/pip"

cd "$environment"/lib/python*/site-packages
find numpy pyarrow -type d -name tests -prune -exec rm -rf {} +
rm -rf pyarrow/{include,includes,src} numpy/_core/include cv2/data/*.xml

# The server has its own Flight and its own S3 client. pyarrow does without the file systems that it lacks.
rm -f pyarrow/{_flight,_azurefs,_gcsfs,_s3fs}.*.so pyarrow/libarrow_{flight,python_flight,azure,gcs,s3}.so*
# A wheel cannot hold links, so it has each of these three times. Only the middle name is loaded.
rm -f pyarrow/libarrow_python*.so pyarrow/libarrow_python*.so.*.*.*

# Of AWS's services, it calls S3 and those that give out credentials.
find botocore/data boto3/data -mindepth 1 -maxdepth 1 -type d \
    ! -name s3 ! -name sts ! -name sso ! -name sso-oidc ! -name signin -exec rm -rf {} +

# Symbols. Libraries that their wheel's builder relinked are left alone, since stripping can break those.
find . -type f -regex '.*\.so[.0-9]*' ! -path '*.libs/*' ! -path './cv2/*' ! -path './numpy/*' ! -path './PIL/*' \
    -exec strip --strip-unneeded {} +
