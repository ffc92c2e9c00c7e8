"""Google Cloud Storage: gs://bucket/key, with Google's application default credentials."""

import importlib
import json
import os
import re
from pathlib import Path
from typing import Any

from batchwire import Denied, NotFound
from batchwire_server.storage.cloud.store import CloudStore
from batchwire_server.storage.private import gcloud_folder

_BUCKET = re.compile(r"[a-z0-9][a-z0-9._-]*")
_KNOWN_TO_OBSTORE = ("service_account", "authorized_user")
_OWN_CREDENTIALS = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_BEARER_TOKEN")  # how obstore's own variables start


class GcsStore(CloudStore):
    title, extra = "Google Cloud Storage", "gcs"
    credentials_advice = (
        "Set the server's GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`, "
        "for an account that may get and list these objects. For a public bucket, set "
        "GOOGLE_SKIP_SIGNATURE=true."
    )

    @property
    def endpoint(self) -> str:
        host = os.environ.get("STORAGE_EMULATOR_HOST") or os.environ.get("GOOGLE_BASE_URL", "")
        return (host if "://" in host or not host else f"http://{host}").rstrip("/")

    def connect(self, bucket: str, client_options: dict[str, Any], retry_config: dict[str, Any]) -> Any:
        from obstore.store import GCSStore

        if not _BUCKET.fullmatch(bucket):
            raise NotFound(f"{bucket!r} is not the name of a bucket, as in gs://bucket/key.")
        settings: dict[str, Any] = {"client_options": client_options, "retry_config": retry_config}
        if self.endpoint:
            settings["base_url"] = self.endpoint
        client_options["allow_http"] = self.endpoint.startswith("http://") or _is_set("GOOGLE_ALLOW_HTTP")
        if os.environ.get("STORAGE_EMULATOR_HOST") or _is_set("GOOGLE_SKIP_SIGNATURE"):
            # With a provider, obstore looks for no credentials even where it overlooks `skip_signature`.
            settings |= {
                "skip_signature": True,
                "credential_provider": lambda: {"token": "", "expires_at": None},
            }
        elif not any(name.startswith(_OWN_CREDENTIALS) for name in os.environ):
            settings |= _default_credentials()
        return GCSStore(bucket, **settings)


def _is_set(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true")


def _default_credentials() -> dict[str, Any]:
    """With no settings from here, obstore asks the machine's metadata service."""
    login = os.path.join(gcloud_folder(), "application_default_credentials.json")
    path = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or login
    if path == login and not os.path.exists(login):
        return {}
    if json.loads(Path(path).read_bytes())["type"] in _KNOWN_TO_OBSTORE:
        return {"application_credentials": path}
    try:
        google_auth = importlib.import_module("google.auth")
        provider = importlib.import_module("obstore.auth.google").GoogleCredentialProvider
        scopes = ["https://www.googleapis.com/auth/cloud-platform"]
        return {"credential_provider": provider(google_auth.default(scopes)[0])}
    except ImportError:
        raise Denied(
            "The server's Google credentials are federated or impersonated, and those need Google's own "
            "library. Install google-auth[requests] on the server."
        ) from None
