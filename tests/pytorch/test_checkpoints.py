"""States under torch.distributed.checkpoint, which restores only the keys of the loading job's own state."""

import json
import re
import shutil
from pathlib import Path

import pytest

from batchwire import Loader, Mix, StateMismatch
from tests.loader.test_golden import GOLDEN, contents, loaders, second_release_loaders
from tests.support.numbered import numbered

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:The shuffle is weak"),
]


@pytest.fixture
def dcp(torch):
    import torch.distributed.checkpoint

    return torch.distributed.checkpoint


@pytest.mark.parametrize("names", ["ab", "abd"])
def test_a_mix_goes_on_with_fewer_sources_or_new_ones(dcp, server, tmp_path, names):
    def mix(names, **options):
        sources = {name: (numbered(tmp_path / name, [100]), 1) for name in names}
        return Loader(Mix(sources), 6, server=server, **options)

    with mix("abc") as loader:
        list(loader.steps(20))
        dcp.save({"loader": loader}, checkpoint_id=tmp_path / "saved")
    with mix(names) as loader, pytest.raises(StateMismatch, match="remix=True"):
        dcp.load({"loader": loader}, checkpoint_id=tmp_path / "saved")
    with mix(names, remix=True) as loader:
        dcp.load({"loader": loader}, checkpoint_id=tmp_path / "saved")
        batch = next(iter(loader))
    firsts = {name: batch.index[batch.source == place].min() for place, name in enumerate(names)}
    assert firsts == {name: 0 if name == "d" else 40 for name in names}


@pytest.mark.parametrize(("file", "name"), [("states-v1.json", "windows"), ("states-v3.json", "named mix")])
def test_the_changelogs_upgrade_step_loads_an_earlier_state(dcp, server, tmp_path, file, name):
    golden, path = json.loads((GOLDEN / file).read_text())[name], tmp_path / "saved"
    shards = shutil.copytree(GOLDEN / "shards", tmp_path / "shards")
    data, options = (loaders if "v1" in file else second_release_loaders)(shards)[name]
    dcp.save({"loader": golden["state"], "other": 1}, checkpoint_id=path)
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    [step] = [code for code in re.findall(r"```python\n(.*?)```", changelog, re.DOTALL) if "dcp" in code]
    with Loader(data, 4, rank=1, world_size=2, server=server, **options) as loader:
        lenient = dcp.DefaultLoadPlanner(allow_partial_load=True)
        with pytest.raises(ValueError, match=r"not a whole state.*CHANGELOG"):
            dcp.load({"loader": loader}, checkpoint_id=path, planner=lenient)
        exec(step, {"loader": loader, "path": path})
        assert contents(loader.repeat(2)) == golden["rest"]
