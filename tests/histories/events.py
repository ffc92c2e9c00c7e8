"""What happens in a history. To add an event, write a function of the world and list it in `EVENTS`.

Every job trains for a few steps after each event. No error is allowed there, or anywhere but in the
event that justifies it, which then ends that job.
"""

import itertools
import json
import os
import pickle
import time
import traceback

import pytest

from batchwire import DataError, StateMismatch
from tests.histories.jobs import WORLD_SIZES
from tests.support.operating import streams_on
from tests.support.proxy import FAULTS
from tests.support.servers import eventually

PAST_PREFETCH = 300
"""More steps than a loader can hold ready."""


def kill_a_replica(world):
    number = world.any_replica()
    world.replicas[number].kill()
    world.train(15)
    world.restart(number)


def drain_a_replica(world):
    number = world.any_replica()
    world.replicas[number].process.terminate()
    world.train(15)
    world.restart(number)


def kill_every_replica(world):
    for replica in world.replicas:
        replica.kill()
    for number in range(len(world.replicas)):
        world.restart(number)
        world.train(5)


def freeze_a_replica(world):
    """Until the jobs have left it. Once thawed, it may still send what it owed them."""
    replica = world.replicas[world.any_replica()]
    world.train(1)
    replica.freeze()
    world.train(15)
    replica.thaw()


def make_s3_flaky(world):
    """It stays so until `mend_s3`. Ten attempts in a row are all but sure to include a good one."""
    world.any_job(lambda job: job.remote)
    world.proxy.faults = dict.fromkeys(FAULTS, 0.05)


def mend_s3(world):
    world.proxy.faults = {}


def fork(world):
    """The child goes on with every job's iterators, and then the parent takes the same steps."""
    if not (pid := os.fork()):
        try:
            for job in world.jobs:
                job.take(3)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0, "the child failed"


def break_out_of_a_loop(world):
    world.any_job().leave_loop()


def resume(world):
    """On any world size, with the same global batch."""
    job = world.any_job()
    state, loaders = json.dumps(job.state()), job.ranks(world.dice.choice(WORLD_SIZES))
    job.adopt(loaders)
    if job.grown:
        for loader in loaders:
            with pytest.raises(StateMismatch):
                loader.load_state_dict(json.loads(state))
        world.end(job, "StateMismatch, as its folder has grown")
        return
    for loader in loaders:
        loader.load_state_dict(json.loads(state))


def resume_with_another_global_batch(world):
    job = world.any_job(lambda job: not (job.grown or job.mixed or job.options.get("drop_last")))
    if not job.rest_of_epoch():
        job.take(1)
    state, found = job.state(), []
    job.adopt(job.ranks(5, global_batch=35))
    for loader in job.loaders:
        loader.load_state_dict(state)
        for batch in loader:
            job.check_values(batch)
            found += batch.index[batch.valid].tolist()
    assert sorted(found) == sorted(row for batch in job.rest_of_epoch() for row in batch.index[batch.valid])
    world.end(job, "it read the rest of its epoch")


def pickle_the_loaders(world):
    """A copy is as if it had loaded the original's state."""
    job = world.any_job()
    job.adopt([pickle.loads(pickle.dumps(loader)) for loader in job.loaders])
    if job.grown:
        with pytest.raises(StateMismatch):
            job.take(1)
        world.end(job, "StateMismatch, as its folder has grown")


def open_a_neighbour(world, job=None):
    """Another user reads the same data on each replica, as it now stands, and leaves."""
    job = job or world.any_job()
    for address in world.addresses:
        with job.ranks(1, addresses=address, seed=1000)[0] as neighbour:
            for batch in itertools.islice(neighbour, 3):
                if not job.grown:
                    job.check_values(batch)


def grow_a_folder(world):
    job = world.any_job()
    job.grow()
    open_a_neighbour(world, job)


def grow_a_folder_and_fail_over(world):
    world.any_job().grow()
    kill_every_replica(world)


def grow_a_folder_between_two_ranks(world):
    """They belong to a neighbour, and share a replica, which must stop the later one."""
    job = world.any_job()
    early, late = job.ranks(2, addresses=world.addresses[world.any_replica()], seed=2000)
    with early, late:
        batches = early.repeat()  # kept, since its stream ends with it
        next(batches)
        job.grow()
        with pytest.raises(ValueError, match="Ranks disagree"):
            next(late.repeat())


def edit_the_config(world):
    """A rolling upgrade changes one job's named dataset. The others must not notice."""
    job = world.any_job(lambda job: job.folders[0].named)
    for folder in job.folders:
        folder.options |= folder.kind.edit
    with pytest.raises(DataError):
        for number in range(len(world.replicas)):
            world.restart(number)
            job.take(5)
        job.take(PAST_PREFETCH)
    world.end(job, "DataError, as its dataset was edited")


def reload_the_config(world):
    """It gains a dataset, and then is spoilt for a while. No job must notice."""
    world.spare_datasets += 1
    number = world.any_replica()
    assert "Reloaded" in world.reload(number)
    world.train(5)
    assert "not reloaded" in world.reload(number, spoilt=True)


def reload_an_edited_dataset(world):
    """The job keeps its definition for as long as it keeps its streams, and never gets the new one."""
    job = world.any_job(lambda job: job.folders[0].named)
    for folder in job.folders:
        folder.options |= folder.kind.edit
    with pytest.raises(DataError):
        for number in range(len(world.replicas)):
            world.reload(number)
            job.take(5)
        for number in range(len(world.replicas)):
            world.restart(number)
        job.take(PAST_PREFETCH)
    for number in range(len(world.replicas)):
        world.reload(number)  # in case the job ended before they all had
    world.end(job, "DataError, as its dataset was edited and reloaded")


def move_streams(world):
    """A replica comes back empty, and streams move to it while their jobs train."""
    kill_a_replica(world)

    def even():
        world.train(2)
        loads = [len(streams_on(address)) for address in world.addresses]
        return max(loads) - min(loads) <= 1

    eventually(even, 60)


def rewrite_a_shard(world):
    """Caches may still serve the old rows, but nothing may serve the new."""
    job = world.any_job()
    world.dice.choice(job.folders).rewrite()
    try:
        job.take(40)
    except DataError:
        world.end(job, "DataError, as its shard was rewritten")
    else:
        world.end(job, "it was served from caches")


def pause(world):
    """The trainers are busy, so every prefetch fills."""
    time.sleep(0.2)


EVENTS = {
    kill_a_replica: 1,
    drain_a_replica: 1,
    freeze_a_replica: 1,
    make_s3_flaky: 2,
    mend_s3: 1,
    fork: 2,
    break_out_of_a_loop: 3,
    resume: 4,
    resume_with_another_global_batch: 1,
    pickle_the_loaders: 3,
    open_a_neighbour: 1,
    grow_a_folder: 1,
    grow_a_folder_and_fail_over: 1,
    grow_a_folder_between_two_ranks: 1,
    edit_the_config: 1,
    reload_the_config: 1,
    reload_an_edited_dataset: 1,
    move_streams: 1,
    rewrite_a_shard: 1,
    pause: 1,
}
"""How many times each happens in a history. The seed picks their order, and whom they happen to."""
