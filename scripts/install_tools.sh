#!/usr/bin/env bash
# Installs the programs that some tests use (MinIO, Azurite, grpcurl, Kubernetes, Helm, buf, promtool) under a folder.
set -euo pipefail
tools=$(realpath -m "${1:-.tools}")

if [ ! -x "$tools/bin/minio" ]; then
    micromamba create -q -y -p "$tools" -c conda-forge \
        minio-server grpcurl etcd kubernetes-server kubernetes-client kubernetes-helm kustomize buf
fi

if [ ! -x "$tools/bin/azurite-blob" ]; then
    command -v npm >/dev/null || micromamba install -q -y -p "$tools" -c conda-forge nodejs
    PATH="$PATH:$tools/bin" npm install --prefix "$tools" --silent --no-audit --no-fund --ignore-scripts azurite@3.35.0
    ln -sf ../node_modules/.bin/azurite-blob "$tools/bin/"
fi

if [ ! -x "$tools/bin/promtool" ]; then
    # conda-forge's Prometheus has no promtool. Debian's is unpacked, not installed, so no service starts.
    work=$(mktemp -d)
    chmod 777 "$work"
    apt-get update -qq || true # without root, the lists that are already there will do
    (cd "$work" && apt-get download -qq prometheus && dpkg-deb -x prometheus_*.deb root)
    cp "$work/root/usr/bin/promtool" "$tools/bin/"
    rm -r "$work"
fi
