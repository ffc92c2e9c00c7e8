"""What a user does with a program. Either version may run these, and each returns only plain values."""

import itertools
import pickle
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

import batchwire
from batchwire import TLS, Batch, Loader, Server, as_tuple, ops
from tests.release.programs import find

EPOCHS = 3
STEPS_TAKEN = 2
"""Where a job stands in its epoch when it is saved."""


def plain(value):
    """A batch as built-in values that are equal only if its types, shapes and bytes all are."""
    match value:
        case Batch():
            place = value.epoch, value.step, value.num_rows, [part.num_rows for part in value.parts()]
            columns = [(name, _column(value, name)) for name in value]
            return place, columns, *map(plain, (value.index, value.valid, value.source))
        case pa.RecordBatch():
            return value.schema.to_string(truncate_metadata=False), repr(value.to_pydict())
        case np.ma.MaskedArray():
            return "masked", plain(np.ma.getmaskarray(value)), plain(value.filled(0))
        case np.ndarray() | np.generic():
            content = plain(value.tolist()) if value.dtype == object else value.tobytes()
            return str(value.dtype), value.shape, content
        case Mapping():
            return [(key, plain(item)) for key, item in value.items()]
        case list() | tuple():
            return [plain(item) for item in value]
    return repr(value)


def _column(batch, name):
    try:
        return plain(batch[name])
    except batchwire.DataError:  # integers with nulls, which only Arrow can hold
        return batch.to_arrow()[name].to_pylist()


def server_at(address, transport="shared_memory"):
    return Server(address, timeout_s=30, shared_memory=transport == "shared_memory")


def rest_of(loader):
    return [plain(batch) for batch in loader.repeat(until=EPOCHS)]


def read(root, name, address, transport="shared_memory", state=None, **changes):
    """The loader's length, and its batches from the start or from a state."""
    with find(root, name).loader(server_at(address, transport), **changes) as loader:
        if state:
            loader.load_state_dict(state)
        batches = rest_of(loader)
        assert loader.stats()["transport"] == transport
        try:
            return len(loader), batches
        except TypeError:
            return None, batches


def read_in_loops(root, name, address):
    """Plain loops, a `break` and `set_epoch`, with the epoch that the loader reports after each."""
    seen = []
    with find(root, name).loader(server_at(address)) as loader:
        for epoch, steps in (None, None), (None, 2), (None, None), (9, None), (None, 3):
            if epoch:
                loader.sampler.set_epoch(epoch)
            seen += [[plain(batch) for batch in itertools.islice(loader, steps)], loader.epoch]
    return seen


def states(root, name, address):
    """The states saved in the middle of epoch 1, and on its last batch."""
    with find(root, name).loader(server_at(address)) as loader:
        loader.set_epoch(1)
        saved = [loader.state_dict() for _ in loader]
    return saved[STEPS_TAKEN - 1], saved[-1]


def pickled_loaders(root, name, address, credentials=None):
    """For each moment of a loader's life, its pickle and the batches that a copy goes on with."""
    server = server_at(address)
    if credentials:
        server = Server([address], token=Path(root, "token"), tls=TLS(**credentials), timeout_s=30)
    program, pickles = find(root, name), {}
    with program.loader(server) as loader:
        pickles["unused"] = pickle.dumps(loader)
        loader.set_epoch(1)
        batches = iter(loader)
        list(itertools.islice(batches, STEPS_TAKEN))
        pickles["mid-epoch"] = pickle.dumps(loader)
        if name != "iterable":
            loader.load_state_dict(loader.state_dict())
            pickles["loaded"] = pickle.dumps(loader)
    if address is None:  # each copy would start a server and workers of its own
        pickles = {moment: pickles[moment] for moment in list(pickles)[-1:]}
    return {moment: (pickled, go_on(pickled)) for moment, pickled in pickles.items()}


def pickled_tuple_loader(root, address):
    loader = find(root, "npz").loader(address, collate_fn=as_tuple)
    return pickle.dumps(loader), go_on(pickle.dumps(loader))


def go_on(pickled):
    with pickle.loads(pickled) as loader:
        return rest_of(loader)


def pickled_batches(root, name, address):
    """One epoch's pickle, and what its batches hold."""
    with find(root, name).loader(server_at(address)) as loader:
        pickled = pickle.dumps(list(loader))
    return pickled, unpickled_batches(pickled)


def unpickled_batches(pickled):
    batches = pickle.loads(pickled)
    return plain(batches), [plain(batch.to_arrow()) for batch in batches if isinstance(batch, Batch)]


def pickled_arguments(root, name):
    """A program's `Dataset` or `Mix`, with its ops and `Pack`, and its options, with their `Shuffle`."""
    program = find(root, name)
    return pickle.dumps((program.data, program.options))


def read_pickled_arguments(pickled, address):
    data, options = pickle.loads(pickled)
    with Loader(data, server=address, **options) as loader:
        return rest_of(loader)


def pickled_names():
    """Every public class and function, pickled by reference, as in a checkpoint's hyperparameters."""
    names = {name: getattr(batchwire, name) for name in batchwire.__all__ if name != "ops"}
    names |= {f"ops.{name}": getattr(ops, name) for name in ops.__all__}
    return {name: pickle.dumps(value) for name, value in names.items()}


def read_source(source, address, state=None, **options):
    with Loader(source, 8, shuffle=True, server=address, **options) as loader:
        if state:
            loader.load_state_dict(state)
        return rest_of(loader)


def state_of_source(source, address):
    with Loader(source, 8, shuffle=True, server=address) as loader:
        next(iter(loader))
        return loader.state_dict()


def error_of(source, address):
    try:
        read_source(source, address)
    except batchwire.Error as error:
        return type(error).__name__
    return None


def stats(root, address):
    with find(root, "pad_last").loader(address) as loader:
        list(loader)
        return loader.stats()
