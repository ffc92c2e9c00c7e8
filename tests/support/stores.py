"""Every kind of store, on loopback. A public bucket of the S3 server stands in for GCS and for a web server.

place = stores.prefix("az")  # as the `bucket` fixture: place.put(path), place.write(key, body), place.uri
"""

import base64
import hmac
import json
import os
import subprocess
import urllib.request
import uuid
from contextlib import suppress
from email.utils import formatdate
from functools import cached_property

from tests.support.s3 import S3, Prefix
from tests.support.servers import eventually, free_port
from tests.support.web import Hub

KINDS = ("s3", "gs", "az", "hf", "http")
LISTABLE = KINDS[:-1]
PUBLIC = "public"
AZURE_ACCOUNT, AZURE_KEY = "test", base64.b64encode(b"testsecret123").decode()


def azure_signature(*lines):
    digest = hmac.digest(base64.b64decode(AZURE_KEY), "\n".join(lines).encode(), "sha256")
    return base64.b64encode(digest).decode()


class Stores:
    def __init__(self, s3):
        self.s3, self.hub, self._azurite, self._azure_port = s3, Hub(), None, free_port()
        azure = f"http://127.0.0.1:{self._azure_port}"
        self.endpoints = dict.fromkeys(KINDS, s3.endpoint) | {"az": azure, "hf": self.hub.endpoint}
        self._roots = {
            "s3": f"s3://{S3.BUCKET}",
            "gs": f"gs://{PUBLIC}",
            "az": "az://data",
            "hf": "hf://datasets/team",
            "http": f"{s3.endpoint}/{PUBLIC}",
        }
        self.prefixes = list(self._roots.values())
        """What a server must be allowed, to read them all."""

    def environment(self, kind, endpoint=None):
        """The variables that point a process at one store, or at a proxy for it."""
        endpoint = endpoint or self.endpoints[kind]
        azure = f"AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};BlobEndpoint={endpoint}/{AZURE_ACCOUNT};"
        return {
            "s3": {"AWS_ENDPOINT_URL": endpoint},
            "gs": {"STORAGE_EMULATOR_HOST": endpoint},
            "az": {"AZURE_STORAGE_CONNECTION_STRING": azure},
            "hf": self.hub.environment() | {"HF_ENDPOINT": endpoint},
            "http": {},
        }[kind]

    def cloud_environment(self):
        """It leaves no library a reason, or a way, to ask a real metadata service."""
        no_identity = {"AZURE_MSI_ENDPOINT": f"{self.hub.endpoint}/identity"}
        return self.environment("gs") | self.environment("az") | no_identity

    def prefix(self, kind, name=None):
        """An empty folder, or on the Hub a repository."""
        name = name or uuid.uuid4().hex
        uri = f"{self._roots[kind]}/{name}"
        if kind == "hf":
            self.hub.commit(f"team/{name}", {})
            return _Place(uri, lambda key, body: self.hub.commit(f"team/{name}", {key: body}))
        if kind == "az":
            azure = self.azure
            return _Place(
                uri,
                lambda key, body: (
                    azure.delete(f"{name}/{key}") if body is None else azure.put(f"{name}/{key}", body)
                ),
            )
        client, bucket = (self.s3.client, S3.BUCKET) if kind == "s3" else (self._public, PUBLIC)

        def store(key, body):
            if body is None:
                client.delete_object(Bucket=bucket, Key=f"{name}/{key}")
            else:
                client.put_object(Bucket=bucket, Key=f"{name}/{key}", Body=body)

        return _Place(uri, store)

    @cached_property
    def _public(self):
        resources = [f"arn:aws:s3:::{PUBLIC}", f"arn:aws:s3:::{PUBLIC}/*"]
        rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": resources}
        self.s3.client.create_bucket(Bucket=PUBLIC)
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        self.s3.client.put_bucket_policy(Bucket=PUBLIC, Policy=policy)
        return self.s3.client

    @cached_property
    def azure(self):
        from obstore.store import AzureStore

        from tests.support.tools import tool

        flags = "--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"
        self._azurite = subprocess.Popen(
            [tool("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", str(self._azure_port), *flags],
            env={**os.environ, "AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"},
            stdout=subprocess.DEVNULL,
        )
        endpoint = f"{self.endpoints['az']}/{AZURE_ACCOUNT}"
        eventually(lambda: _create_container(endpoint), 90)
        account = {"account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY, "endpoint": endpoint}
        return AzureStore("data", **account, client_options={"allow_http": True})

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.hub.close()
        if self._azurite:
            self._azurite.kill()
            self._azurite.wait()


class _Place(Prefix):
    def __init__(self, uri, store):
        self.uri, self._store = uri, store

    def write(self, key, body):
        self._store(key, body)
        return f"{self.uri}/{key}"

    def delete(self, key):
        self._store(key, None)


def _create_container(endpoint):
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
    signed = [f"{name}:{value}" for name, value in headers.items()]
    resource = f"/{AZURE_ACCOUNT}/{AZURE_ACCOUNT}/data"
    signature = azure_signature("PUT", *[""] * 11, *signed, resource, "restype:container")
    headers["Authorization"] = f"SharedKey {AZURE_ACCOUNT}:{signature}"
    request = urllib.request.Request(f"{endpoint}/data?restype=container", headers=headers, method="PUT")
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request):
        return True
    return False
