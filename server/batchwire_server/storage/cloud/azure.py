"""Azure Blob Storage and Data Lake Storage: az://container/key, or abfss://container@account.HOST/key.

obstore reads most of Azure's variables itself. This adds those that only Azure's own tools know.
"""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from batchwire import Denied, NotFound
from batchwire_server.storage.cloud.store import CloudStore
from batchwire_server.storage.private import azure_folder

# The credentials go to the host that this names, so it must be one of Azure's own.
_CLOUDS = r"core\.windows\.net|core\.chinacloudapi\.cn|core\.usgovcloudapi\.net|fabric\.microsoft\.com"
_BUCKET = re.compile(rf"([\w$-]+)(?:@([a-z0-9-]+)(?:\.(?:dfs|blob)\.({_CLOUDS}))?)?", re.ASCII)
_ACCOUNTS_OWN = ("account_key", "sas_key")


class AzureStore(CloudStore):
    title, extra = "Azure Storage", "azure"
    credentials_advice = (
        "Set the server's AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN, or "
        "use an identity, such as that of `az login`, with the role Storage Blob Data Reader. For a public "
        "container, set AZURE_SKIP_SIGNATURE=true."
    )

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._settings = _account_settings()

    @property
    def endpoint(self) -> str:
        return self._settings.get("endpoint") or self._settings.get("account_name", "")

    def connect(self, bucket: str, client_options: dict[str, Any], retry_config: dict[str, Any]) -> Any:
        from obstore.store import AzureStore

        if not (match := _BUCKET.fullmatch(bucket)):
            raise NotFound(
                f"{bucket!r} is not a container, as in az://container/key or "
                "abfss://container@account.dfs.core.windows.net/key."
            )
        container, account, cloud = match.groups()
        config: dict[str, Any] = dict(self._settings)
        if account and config.setdefault("account_name", account) != account:
            config = {"account_name": account}  # which must get none of the other account's secrets
        if "account_name" not in config:
            raise Denied(
                f"The container {container!r} needs an account. Set the server's AZURE_STORAGE_ACCOUNT, or "
                f"write abfss://{container}@ACCOUNT.dfs.core.windows.net."
            )
        config.setdefault("endpoint", f"https://{config['account_name']}.blob.{cloud or 'core.windows.net'}")
        if "AZURE_CREDENTIAL_TYPE" not in os.environ or config["account_name"] != self._settings.get(
            "account_name", account
        ):
            config["credential_type"] = _credential_type(config)
        client_options["allow_http"] = config["endpoint"].startswith("http://")
        options: dict[str, Any] = {"client_options": client_options, "retry_config": retry_config}
        return AzureStore(container, **config, **options)


def _account_settings() -> dict[str, str]:
    """The account that the environment names, with its endpoint and its secret, under obstore's names."""

    def variable(*endings: str) -> str | None:
        return next(filter(None, (os.environ.get(f"AZURE_{ending}") for ending in endings)), None)

    pairs = (item.strip().partition("=") for item in (variable("STORAGE_CONNECTION_STRING") or "").split(";"))
    if given := {name.lower(): value for name, _, value in pairs if value}:
        endpoint, name = given.get("blobendpoint", "").rstrip("/"), given.get("accountname")
        if name and not endpoint and "endpointsuffix" in given:
            endpoint = f"https://{name}.blob.{given['endpointsuffix']}"
        name = name or endpoint.partition("://")[2].partition(".")[0]
        found = [name, endpoint, given.get("accountkey"), given.get("sharedaccesssignature")]
    else:
        found = [
            variable("STORAGE_ACCOUNT_NAME", "STORAGE_ACCOUNT"),
            variable("STORAGE_ENDPOINT", "ENDPOINT", "STORAGE_SERVICE_ENDPOINT"),
            variable("STORAGE_ACCOUNT_KEY", "STORAGE_ACCESS_KEY", "STORAGE_MASTER_KEY", "STORAGE_KEY"),
            variable("STORAGE_SAS_KEY", "STORAGE_SAS_TOKEN"),
        ]
    names = "account_name", "endpoint", *_ACCOUNTS_OWN
    return {name: value for name, value in zip(names, found, strict=True) if value}


def _credential_type(config: dict[str, str]) -> str:
    """The first kind that the server has. Left to itself, obstore would never use `az login`'s."""

    def has(name: str) -> bool:
        return bool(os.environ.get(f"AZURE_{name}") or os.environ.get(f"AZURE_STORAGE_{name}"))

    signed_in = shutil.which("az") and any(Path(azure_folder()).glob("msal_token_cache.*"))
    kinds = {
        "access_key": "account_key" in config,
        "sas_token": "sas_key" in config,
        "bearer_token": bool(os.environ.get("AZURE_STORAGE_TOKEN")),
        "client_secret": has("CLIENT_SECRET"),
        "workload_identity": has("FEDERATED_TOKEN_FILE"),
        "azure_cli": has("USE_AZURE_CLI") or signed_in,
    }
    return next((kind for kind, present in kinds.items() if present), "managed_identity")
