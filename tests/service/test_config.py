import re
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import TLS, Dataset, Denied, Loader, NotFound, Server, ops
from tests.support.certificates import CertificateAuthority
from tests.support.internals import OPTIONS, load
from tests.support.operating import batchwire, next_address, numbers, samples, scrape
from tests.support.reading import read_all
from tests.support.servers import ServerProcess

PAGE = Path(__file__).parents[2] / "docs/configuration.md"
CONFIG = """
listen = "127.0.0.1:0"
health_listen = "unix:health.sock"
metrics_listen = "127.0.0.1:0"
allow = ["open"]
memory = "64MiB"
cache_dir = "cache"
cache_size = 1_000_000
spill_size = "1GiB"
processes = 1
threads = 3
max_streams = 7
token_file = "token"
tls_cert = "ca/server.crt"
tls_key = "ca/server.key"
tls_client_ca = "ca/ca.crt"
allow_unauthenticated = false
log_format = "json"
log_level = "debug"

[datasets.english]
source = ["table.parquet"]
format = "parquet"
columns = ["id"]
filter = [["lang", "==", "en"]]
ops = [{op = "Cast", column = "id", dtype = "float32"}, {op = "Rename", old = "id", new = "data"}]
on_error = "fill"

[datasets.packed]
source = "x.npy"
pack = {column = "data", length = 30, remainder = "drop"}

[datasets.paired]
source = {x = "x.npy", y = "open/y.npy"}

[datasets.squares]
indexable = "beside_config:Squares"
arguments = {rows = 9}
workers = 1
columns = ["data"]
ops = [{op = "Map", f = "scale"}]

[datasets.countdown]
iterable = "beside_config:Countdown"
arguments = {start = 3}
worker_init = "beside_config:prepare"

[maps.scale]
function = "beside_config:scale"
arguments = {factor = 10}
workers = 1
"""
CODE = """
offset = 0

def prepare(worker_id):
    global offset
    offset = 100

def scale(row, rng, factor):
    return {"data": row["data"] * factor}

class Squares:
    def __init__(self, rows):
        self.rows = rows
    def __len__(self):
        return self.rows
    def __getitem__(self, number):
        return {"data": number**2, "hidden": 0}

class Countdown:
    def __init__(self, start):
        self.start = start
    def __iter__(self):
        return (offset + number for number in range(self.start, 0, -1))
"""


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    root = tmp_path_factory.mktemp("config")
    authority = CertificateAuthority(root / "ca")
    authority.issue("server")
    cert, key = authority.issue("client")
    tls = TLS(ca=authority.path, cert=cert, key=key)
    numbers(root / "x.npy")
    numbers(root / "open/y.npy", first=500)
    pq.write_table(pa.table({"id": range(6), "lang": ["en", "fr"] * 3}), root / "table.parquet")
    for name, text in ("server.toml", CONFIG), ("beside_config.py", CODE), ("token", "secret"):
        (root / name).write_text(text)
    flags = f"extra={root / 'x.npy'}", "--config", root / "server.toml", "--max-streams", 9
    with ServerProcess(*flags, listen=None) as process:
        yield SimpleNamespace(
            root=root,
            process=process,
            health=next_address(process, "health"),
            metrics=next_address(process, "metrics"),
            server=Server(process.address, token="secret", tls=tls, timeout_s=30),
        )


def read(configured, data):
    return {name: column.tolist() for name, column in read_all(data, server=configured.server).items()}


def loaded(tmp_path, text):
    (path := tmp_path / "server.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load(str(path), {}, [])


def test_every_top_level_key_takes_effect_and_flags_override(configured):
    # direct_listen cannot go with TLS, so test_direct.py has it. test_listening.py has allow_plaintext.
    assert {*tomllib.loads(CONFIG), "direct_listen", "allow_plaintext"} == {*OPTIONS, "datasets", "maps"}
    found = samples(scrape(configured.metrics))
    levels = [found[f"batchwire_{name}"] for name in ("memory_budget_bytes", "threads", "max_streams")]
    assert levels == [64 << 20, 3, 9]
    assert configured.health == f"unix:{configured.root}/health.sock"
    assert (configured.root / "cache").is_dir()
    assert configured.process.log().startswith('{"time"')
    assert read(configured, configured.root / "open") == {"data": list(range(500, 600))}
    assert read(configured, "extra") == {"data": list(range(100))}
    with pytest.raises(Denied):
        read(configured, configured.root / "x.npy")


def test_named_datasets_have_their_options_and_ops(configured):
    english = read_all("english", server=configured.server)
    assert (list(english), english["data"].dtype, english["data"].tolist()) == (["data"], "f4", [0, 2, 4])
    assert read(configured, "packed") == {"data": np.arange(90).reshape(3, 30).tolist()}
    assert read(configured, "paired") == {"x": list(range(100)), "y": list(range(500, 600))}


def test_a_client_may_narrow_a_named_dataset_but_not_widen_it(configured):
    narrowed = Dataset("english", filter=[("id", ">", 0)], ops=[ops.Rename("data", "mine")])
    assert read(configured, narrowed) == {"mine": [2, 4]}
    for options in {"columns": ["lang"]}, {"filter": [("lang", "==", "fr")]}:
        with pytest.raises(Denied, match="offers only the columns"):
            read(configured, Dataset("english", **options))


def test_python_sources_and_maps_run_by_name_and_no_other_code_does(configured):
    assert read(configured, "squares") == {"data": [10 * number**2 for number in range(9)]}
    assert read(configured, Dataset("extra", ops=[ops.Map("scale")])) == {"data": list(range(0, 1000, 10))}
    with Loader("countdown", 2, server=configured.server) as loader:
        assert [batch["data"].tolist() for batch in loader] == [[103, 102], [101]]
    with pytest.raises(NotFound, match="no Map function named"):
        read(configured, Dataset("extra", ops=[ops.Map("beside_config:scale")]))


def test_a_mistake_stops_the_server_with_one_line(tmp_path):
    (path := tmp_path / "server.toml").write_text('listen = "127.0.0.1:0"\nmemroy = "1G"')
    result = batchwire("serve", "--config", path)
    said = f"batchwire serve: Config file '{path}': Unknown key 'memroy'. Did you mean 'memory'?\n"
    assert (result.returncode, result.stdout, result.stderr) == (1, "", said)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('cache-dir = "x"', "Did you mean 'cache_dir'"),
        ('[dataset.a]\nsource = "x"', "Did you mean 'datasets'"),
        ('[datasets.a]\nsorce = "x"', "'sorce' in datasets.a. Did you mean 'source'"),
        ('[datasets.a]\nsource = "x"\nmemory = "1G"', "Move it above the first [table]"),
        ('[datasets.a]\nsource = "x"\nworkers = 2', "datasets.a.workers does not apply"),
        ('[datasets.a]\nsource = "x"\nindexable = "m:n"', "exactly one of"),
        ('[datasets.a]\nsource = "ftp://example.invalid/x"', "datasets.a.source: 'ftp:"),
        ('[datasets.a]\nsource = "x"\nops = [{op = "image"}]', "ops[0]: There is no op 'image'. Did you"),
        ('[datasets.a]\nsource = "x"\nops = [{op = "Image"}]', "ops[0].column is missing"),
        ('[datasets.a]\nsource = "x"\nops = [{op = "Image", colum = "c"}]', "Did you mean 'column'"),
        ('[datasets.a]\nsource = "x"\nops = [{op = "Map", f = "g"}]', "no map named 'g'"),
        ('[datasets.a]\nindexable = "module.name"', 'must be like "package.module:name"'),
        ('[datasets."a/b"]\nsource = "x"', "is not a name"),
        ('[maps.a]\nfunction = "m:n"\nworkers = 0', "maps.a.workers"),
        ('[tokens.a]\nfile = "x"', "tokens.a grants nothing"),
        ('[tokens.a]\nfile = "x"\ndatasets = ["b"]', "no dataset named 'b'"),
        ('allow = "/data"', "allow must be a list, not a string"),
        ('allow = [""]', "must not be empty"),
        ('allow_unauthenticated = "false"', "must be true or false"),
        ("threads = true", "threads must be an integer"),
        ("memory = 8", "Add a unit"),
        ('listen = "7420"', "needs a host and a port"),
        ('cache_size = "1G"', "needs --cache-dir"),
        ('cache_dir = "x/cache"\n[datasets.a]\nsource = "x"', "is inside dataset 'a'"),
        ('tls_cert = "x"', "Give both"),
        ('tls_client_ca = "x"', "needs the server's own"),
        ("memory: 1G", "not valid TOML"),
        ("threads = 2\nmemory =\u00a0'1G'", "That line has a no-break space"),
        ("memory = \u201c1G\u201d", "That line has a left double quotation mark"),
        ("# café".encode("latin-1"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, text, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        loaded(tmp_path, text)


@pytest.mark.parametrize("text", ['token = "hunter2"', 'tokens = ["hunter2"]', 'tokens.a = "hunter2"'])
def test_a_token_put_in_the_file_is_refused_and_not_quoted(tmp_path, text):
    with pytest.raises(ValueError, match="token") as caught:
        loaded(tmp_path, text)
    assert "hunter2" not in str(caught.value)


def test_a_file_saved_on_windows_means_the_same(tmp_path):
    text = CONFIG.partition("[datasets.squares]")[0]
    assert loaded(tmp_path, text.replace("\n", "\r\n").encode("utf-8-sig")) == loaded(tmp_path, text)
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        loaded(tmp_path, text.encode("utf-16"))


def test_the_page_lists_every_option_and_its_examples_load(tmp_path):
    page = PAGE.read_text()
    assert set(re.findall(r"^\| `--([a-z-]+)", page, re.MULTILINE)) == {
        "config",
        *(key.replace("_", "-") for key in OPTIONS),
    }
    config = loaded(tmp_path, "\n".join(re.findall(r"```toml\n(.*?)```", page, re.DOTALL)))
    assert config.datasets and config.code and config.tokens
