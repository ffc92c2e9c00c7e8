"""Runs an unpacked image's own command, and checks it from outside. check_image.sh calls this.

The server gets the image's user and environment, a read-only root with nothing writable in it, and its
own mount and PID namespaces. It shares this machine's network, as containers in a pod do, so every
address is moved to loopback.
"""

import io
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from batchwire import Denied, Loader, Server

ROWS = 1000
LATE_LIBRARIES = """
import importlib, pkgutil
import boto3, batchwire_server, pyarrow.dataset, pyarrow.fs
import cv2, deltalake, google_crc32c, PIL.Image, prometheus_client, simplejpeg, tokenizers

for module in pkgutil.walk_packages(batchwire_server.__path__, "batchwire_server."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
assert google_crc32c.implementation == "c"
for service in "s3", "sts", "sso", "sso-oidc":
    boto3.Session("key", "secret", region_name="us-east-1").client(service, endpoint_url="http://127.0.0.1:1")
"""

# The mounts end with the namespace. Arguments: the image, the folders for /data and /run/secrets, the
# mode of /tmp, and a command.
ENTER = """
root=$1 data=$2 secrets=$3 tmp=$4; shift 4
mount --bind "$root" "$root"
mount -t proc proc "$root/proc"
mount -t tmpfs -o mode=755 tmpfs "$root/dev"
for device in null urandom; do
    touch "$root/dev/$device"
    mount --bind "/dev/$device" "$root/dev/$device"
done
mount --bind -o ro "$data" "$root/data"
mkdir -p "$root/run/secrets"
mount --bind -o ro "$secrets" "$root/run/secrets"
mount -t tmpfs -o "$tmp" tmpfs "$root/tmp"
mount -o remount,bind,ro "$root"
exec "$@"
"""


def check(promise, holds, result=None):
    """`result` is that of the command which was to show it."""
    if not holds:
        sys.exit(f"FAILED: {promise}" + (f"\n{result.stdout}{result.stderr}" if result else ""))
    print(f"ok: {promise}", flush=True)


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def run(command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def picture(kind):
    Image.new("RGB", (32, 32), "red").save(file := io.BytesIO(), kind)
    return file.getvalue()


def reads_an_epoch(server, transport):
    with Loader("/data", 64, shuffle=True, server=server) as loader:
        rows = np.concatenate([batch["data"] for batch in loader]).tolist()
        return loader.stats()["transport"] == transport and rows != sorted(rows) == list(range(ROWS))


def is_denied(server):
    try:
        with Loader("/data", server=server) as loader:
            len(loader)
    except Denied:
        return True
    return False


def main(root, image, work):
    data, tokens, token = work / "data", work / "secrets", secrets.token_hex(32)
    data.mkdir()
    tokens.mkdir()
    np.save(data / "rows.npy", np.arange(ROWS))
    (data / ".pictures").mkdir()  # hidden, so that it is no part of the dataset at /data
    pq.write_table(pa.table({"image": [picture("JPEG"), picture("PNG")]}), data / ".pictures/0.parquet")
    deltalake.write_deltalake(data / ".delta", pa.table({"id": range(5)}))

    def inside(*command, tmp="ro"):
        isolate = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
        enter = [
            "sh",
            "-ec",
            ENTER,
            "sh",
            root,
            data,
            tokens,
            tmp,
            "chroot",
            f"--userspec={image['User']}",
            root,
        ]
        return [*isolate, *enter, "/usr/bin/env", "-i", *image["Env"], *command]

    addresses = {"7420": free_address(), "7421": free_address()}
    arguments = [re.sub(r"[\d.]+:(\d+)$", lambda found: addresses[found[1]], word) for word in image["Cmd"]]
    serve = inside(*image["Entrypoint"], *arguments)
    health = inside(*image["Healthcheck"]["Test"][1:], addresses["7421"])

    check("the root is read-only", "Read-only file system" in run(inside("touch", "/var/tmp/file")).stderr)
    extras = run(inside("python", "-c", LATE_LIBRARIES))
    check("the libraries that load late can be loaded", extras.returncode == 0, extras)
    check(
        "pip would install beside Batchwire",
        "Name: batchwire" in run(inside("pip", "show", "batchwire")).stdout,
    )
    pictures = run(
        inside(
            "batchwire", "inspect", "/data/.pictures/0.parquet", "--verify", "--op", 'Image("image", size=8)'
        )
    )
    check(
        "it decodes the JPEGs and PNGs of a parquet file",
        "2 of 2 rows read correctly" in pictures.stdout,
        pictures,
    )
    table = run(inside("batchwire", "inspect", "/data/.delta", "--verify", tmp="rw"))
    check("given a /tmp, it reads a Delta table", "5 of 5 rows read correctly" in table.stdout, table)
    refusal = run(serve)
    check("it does not start without a token", refusal.returncode and "/run/secrets/" in refusal.stderr)
    check("the health check fails with no server", run(health).returncode == 1)

    (tokens / "batchwire-token").write_text(token)
    ca, key = tokens / "batchwire.crt", tokens / "batchwire.key"
    identity = "-subj", "/CN=batchwire", "-addext", "subjectAltName=IP:127.0.0.1"
    run(["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *identity, "-keyout", key, "-out", ca])
    key.chmod(0o644)
    outer = subprocess.Popen(serve, stdout=subprocess.PIPE, text=True)
    try:
        check("it starts", outer.stdout.readline().startswith("listening on "))
        init = int(run(["pgrep", "--parent", str(outer.pid)]).stdout)
        status = dict(line.split(":", 1) for line in Path(f"/proc/{init}/status").read_text().splitlines())
        check(
            "it is PID 1, and not root",
            status["NSpid"].split()[-1] == "1" and "0" not in status["Uid"].split(),
        )
        check("the health check passes", run(health).returncode == 0)

        address = addresses["7420"]
        answer = run(["grpcurl", "-cacert", ca, address, "grpc.health.v1.Health/Check"]).stdout
        check("grpcurl finds it serving", '"SERVING"' in answer)
        check(
            "grpcurl lists the service",
            "batchwire.v1." in run(["grpcurl", "-cacert", ca, address, "list"]).stdout,
        )
        check("a client with no token is denied", is_denied(Server(address, tls=ca)))
        for transport in "grpc", "shared_memory":
            server = Server(address, token=token, tls=ca, shared_memory=transport == "shared_memory")
            check(
                f"a client outside reads a shuffled epoch by {transport}", reads_an_epoch(server, transport)
            )

        os.kill(init, signal.SIGTERM)
        check("it exits 0 on SIGTERM", outer.wait(15) == 0)
    finally:
        outer.kill()


if __name__ == "__main__":
    os.umask(0o022)  # the image's user must be able to read what is mounted
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], json.loads(Path(sys.argv[2]).read_text())["Docker"]["config"], Path(folder))
