"""What a release saved goes on with the rows and values that it implied, though the defaults have changed."""

import base64
import json
import pickle
from pathlib import Path

import pytest

from batchwire import DataError, Dataset, Loader, ops
from tests.loader.earlier_programs import ROWS, loader_for, rest_of, write_files

FOLDER = Path(__file__).parents[1] / "golden"
GOLDEN = json.loads((FOLDER / "earlier-defaults.json").read_text())
GOLDEN["1dadf57"] |= json.loads((FOLDER / "earlier-defaults-labels.json").read_text())["1dadf57"]
CASES = [(release, name) for release, programs in GOLDEN.items() for name in programs]

pytestmark = pytest.mark.slow  # each has an embedded server, since a pickle holds its server's address


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    write_files(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("release", "name"), [case for case in CASES if case[1] in ROWS])
def test_a_state(release, name):
    golden = GOLDEN[release][name]
    with loader_for(name) as loader:
        loader.load_state_dict(golden["state"])
        saved_again = json.loads(json.dumps(loader.state_dict()))
        assert rest_of(loader) == golden["rest"]
    if release == "1dadf57":
        with loader_for(name) as loader:
            loader.load_state_dict(saved_again)
            assert rest_of(loader) == golden["rest"]


@pytest.mark.parametrize(("release", "name"), CASES)
def test_a_pickle(release, name):
    golden = GOLDEN[release][name]
    pickled_again = pickle.dumps(pickle.loads(base64.b64decode(golden["pickle"])))
    with pickle.loads(pickled_again) as loader:
        assert rest_of(loader) == golden["rest"]


def test_a_state_lifts_no_refusal_of_an_op():
    data = Dataset("gap", ops=[ops.Normalize("data", 0, 1e-37)])
    with Loader(data, 2, shuffle=True, rank=1, world_size=2) as loader:
        loader.load_state_dict(GOLDEN["1dadf57"]["gap"]["state"])
        with pytest.raises(DataError, match="overflow"):
            rest_of(loader)
