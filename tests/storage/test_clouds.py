"""The credentials of GCS and Azure, their folders, and writing to the stores that allow it."""

import json
import os
from urllib.parse import urlencode

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import Denied, Loader, NotFound
from tests.support.internals import Access, AzureStore, Progress, Storage, cli, retries
from tests.support.reading import read_all
from tests.support.stores import AZURE_ACCOUNT, AZURE_KEY, azure_signature
from tests.support.tools import tool
from tests.support.web import Site


def contents(uri):
    storage = Storage()
    return {
        entry.name: storage.read_head(entry.file, 99) for entry in storage.find(uri, Access(), Progress())
    }


def sas_token(permissions):
    fields = {"sp": permissions, "ss": "b", "srt": "co", "st": "", "se": "2099-01-01T00:00:00Z"}
    fields |= {"sip": "", "spr": "", "sv": "2019-12-12"}
    signature = azure_signature(AZURE_ACCOUNT, *fields.values(), "")
    return urlencode({name: value for name, value in fields.items() if value} | {"sig": signature})


@pytest.fixture
def azure(stores, monkeypatch):
    """A folder with one blob, and an environment that names its account and no credentials."""
    place = stores.prefix("az")
    place.write("a", b"blob")
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", AZURE_ACCOUNT)
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"{stores.endpoints['az']}/{AZURE_ACCOUNT}")
    monkeypatch.setenv("AZURE_CONFIG_DIR", os.devnull)
    monkeypatch.setattr(retries, "FIRST_PAUSE_S", 0.0001)
    return place


@pytest.mark.parametrize("container", ["az://data", "abfs://data", "abfss://data@test.dfs.core.windows.net"])
def test_azure_takes_the_variables_of_its_own_tools(azure, monkeypatch, container):
    endpoint, token = os.environ["AZURE_STORAGE_ENDPOINT"], sas_token("rl")
    for name, value in {
        "KEY": AZURE_KEY,
        "SAS_TOKEN": f"?{token}",
        "CONNECTION_STRING": f"AccountName=test;BlobEndpoint={endpoint}/;SharedAccessSignature={token}",
    }.items():
        with monkeypatch.context() as patch:
            patch.setenv(f"AZURE_STORAGE_{name}", value)
            assert contents(azure.uri.replace("az://data", container)) == {"a": b"blob"}


def test_a_sas_token_is_not_shown_when_azure_refuses_it(azure, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", token := sas_token("r"))
    assert contents(f"{azure.uri}/a") == {"a": b"blob"}
    with pytest.raises(Denied, match=r"403.*AZURE_STORAGE_SAS_TOKEN") as refusal:
        contents(azure.uri)
    assert token[-20:] not in str(refusal.value) and "sig=" not in str(refusal.value)


def test_an_identity_is_used_where_azure_has_no_key(azure, monkeypatch):
    with Site() as site:
        monkeypatch.setenv("AZURE_MSI_ENDPOINT", f"{site.endpoint}/identity")
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", site.endpoint)
        with pytest.raises(Denied, match=r"no credentials.*az login"):
            contents("az://data/a")
        site.files["/identity"] = json.dumps({"access_token": "issued", "expires_on": "4000000000"}).encode()
        site.next_answers = [(503, {}, b"")]
        assert Storage().stat("az://data/a", Access()) is None
        assert site.seen[-1] == ("/data/a", "", "Bearer issued")


def test_one_accounts_secrets_and_endpoint_are_not_used_for_another(azure, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", sas_token("rl"))
    config = AzureStore(None).connect("data@other.dfs.core.windows.net", {}, {}).config  # it sends nothing
    assert config["endpoint"] == "https://other.blob.core.windows.net"
    assert config["credential_type"] == "managed_identity"


def test_a_blob_that_marks_a_folder_is_no_file(stores, azure, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_KEY", AZURE_KEY)
    for name in "cat", "dog":
        key = f"{azure.uri.removeprefix('az://data/')}/{name}"
        stores.azure.put(key, b"", attributes={"hdi_isfolder": "true"})
    for name in "cat-2/a", "cat/a", "empty":
        azure.write(name, b"")
    assert list(contents(azure.uri)) == ["a", "cat/a", "cat-2/a", "empty"]
    assert Storage().other_folders(f"{azure.uri}/", {"cat"}, Progress()).keys() == {"cat-2", "dog"}


def test_gcs_takes_googles_default_credentials(tmp_path, monkeypatch):
    path = tmp_path / "application_default_credentials.json"
    with Site() as site:
        # This variable is never unset below, so obstore has no cause to ask a metadata service.
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
        monkeypatch.setenv("GOOGLE_BASE_URL", site.endpoint)
        monkeypatch.delenv("STORAGE_EMULATOR_HOST")
        with pytest.raises(Denied, match="GOOGLE_APPLICATION_CREDENTIALS"):
            contents("gs://data/a")
        key = private_key()
        account = {"private_key": key, "private_key_id": "1", "client_email": "a@localhost"}
        path.write_text(json.dumps({"type": "service_account", **account}))
        site.next_answers = [(401, {}, b"")]
        assert Storage().stat("gs://data/a", Access()) is None
        assert site.seen[-1].authorization.startswith("Bearer ey")  # a token that the key itself has signed
        with pytest.raises(Denied, match="own secrets"):
            contents(str(path))


def private_key():
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return rsa.generate_private_key(65537, 2048).private_bytes(*form).decode()


@pytest.mark.parametrize("kind", ["s3", "gs", "az"])
def test_a_file_is_written_whole_or_not_at_all(stores, kind):
    if kind == "gs":
        tool("minio")  # moto, which otherwise stands in for GCS, answers this upload with a 500
    uri, storage, body = f"{stores.prefix(kind).uri}/a", Storage(), os.urandom(9 << 20)
    with pytest.raises(KeyError), storage.writing(uri) as file:
        file.write(b"half")
        raise KeyError
    with pytest.raises(NotFound):
        contents(uri)
    with storage.writing(uri) as file:
        file.write(body)
    assert storage.read_head(storage.stat(uri, Access()), 10 << 20) == body


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3", "gs", "az"])
def test_index_and_tokenize_write_to_a_store(tmp_path, stores, server, capsys, kind):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    pq.write_table(pa.table({"text": ["a b", "b b"]}), tmp_path / "0.parquet")
    place = stores.prefix(kind)
    source, output = place.put(tmp_path / "0.parquet", "text/0.parquet"), f"{place.uri}/tokens"
    command = ["tokenize", f"{place.uri}/text", "--tokenizer", str(tmp_path), "-o"]
    for _ in range(2):
        cli.main([*command, output])
        cli.main(["index", output, "-o", f"{place.uri}/all.json"])
    assert "1 shard had been done before" in capsys.readouterr().out
    with Loader(f"{place.uri}/all.json", 2, server=server) as loader:
        assert next(iter(loader)).to_arrow()["input_ids"].to_pylist() == [[0, 1], [1, 1]]
    for wrong in [*command, f"{place.uri}/text/out"], ["index", output, "-o", source]:
        assert cli.main(wrong) == 1
    assert len(read_all(f"{place.uri}/text", server=server)["text"]) == 2
