"""Map's `rng` is made in a quicker way, but is `np.random.default_rng(key)` whatever is done with it."""

import copy
import pickle

import numpy as np
import pytest

from batchwire import Dataset, ops
from tests.support.internals import row_generators
from tests.support.reading import read_all

KEYS = [0, 1, 2**32 - 1, 2**32, 2**63, 2**64 - 1, *np.random.PCG64(3).random_raw(50).tolist()]
USES = {
    "draws": lambda rng: [rng.integers(9, dtype=np.uint32), rng.normal(), *rng.permutation(5)],
    "spawns": lambda rng: [child.random() for _ in range(2) for child in rng.spawn(2)],
    "pickles": lambda rng: (rng.spawn(1)[0].random(), pickle.loads(pickle.dumps(rng)).spawn(1)[0].random()),
    "copies": lambda rng: copy.deepcopy(rng).spawn(1)[0].random(),
    "jumps": lambda rng: rng.bit_generator.jumped().state,
    "seeds another": lambda rng: np.random.MT19937(rng.bit_generator.seed_seq).random_raw(),
    "looks inside": lambda rng: (repr(s := rng.bit_generator.seed_seq), s.entropy, s.state, s.pool.tolist()),
    "types": lambda rng: (type(rng), isinstance(rng.bit_generator.seed_seq, np.random.SeedSequence)),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_each_is_numpys_own(use):
    made = list(map(row_generators.generators(KEYS), range(len(KEYS))))
    assert type(made[0].bit_generator.seed_seq) is not np.random.SeedSequence, "the quick way is not taken"
    assert [use(rng) for rng in made] == [use(np.random.default_rng(key)) for key in KEYS]


def test_a_map_draws_the_same_in_parcels_of_any_size(tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(64))

    def draw(row, rng):
        fresh = np.random.default_rng(rng.bit_generator.seed_seq.entropy)
        return {"drawn": rng.random(), "expected": fresh.random()}

    found = read_all(Dataset(path, ops=[ops.Map(draw)]), 32)
    assert len(set(found["drawn"])) == 64 and (found["drawn"] == found["expected"]).all()
