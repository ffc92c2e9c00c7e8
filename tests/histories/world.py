"""All that a history acts on: replicas, the S3 proxy in front of their storage, and jobs."""

import itertools
import time

from tests.histories.datasets import KINDS
from tests.histories.jobs import BatchingJob, Job
from tests.support.operating import reload
from tests.support.proxy import Proxy
from tests.support.servers import ServerProcess
from tests.support.transports import DIRECT

REPLICAS = 2
JOBS_AT_ONCE = 3
JOBS_IN_ALL = 24


class World:
    def __init__(self, dice, root, bucket, s3_endpoint, calm_address):
        self.dice, self._root, self._bucket, self._calm_address = dice, root, bucket, calm_address
        self._began = time.monotonic()
        self.proxy = Proxy(s3_endpoint, seed=dice.random(), stall_s=0.3)
        # All the jobs are drawn now, since their named datasets must be in the config from the start.
        kinds = itertools.cycle(dice.sample(KINDS, len(KINDS)))
        self._planned = [self._draw_job(number, next(kinds)) for number in range(JOBS_IN_ALL)]
        self._waiting, self.jobs = list(self._planned), []
        self.spare_datasets = 0
        self.replicas = [self._serve(number, "127.0.0.1:0") for number in range(REPLICAS)]
        self.addresses = [replica.address for replica in self.replicas]

    def say(self, text):
        print(f"{time.monotonic() - self._began:5.1f}s {text}", flush=True)

    def any_job(self, suits=lambda job: True):
        """A running job that suits. If there is none, one begins."""
        suitable = [job for job in self.jobs if suits(job)]
        job = self.dice.choice(suitable) if suitable else self._begin(next(filter(suits, self._waiting)))
        self.say(f"  {job.name}, at epoch {job.epoch}, step {job.step}, on {len(job.loaders)} ranks")
        return job

    def end(self, job, why):
        self.say(f"  {job.name} ends: {why}")
        self.jobs.remove(job)
        job.close()

    def train(self, steps):
        while len(self.jobs) < JOBS_AT_ONCE:
            self._begin(self._waiting[0])
        for job in self.jobs:
            job.take(steps)

    def any_replica(self):
        number = self.dice.randrange(REPLICAS)
        self.say(f"  replica {number}")
        return number

    def restart(self, number):
        """On the same address, with the config as it now stands. It remembers only its disk cache."""
        self._retire(number)
        self.replicas[number] = self._serve(number, self.addresses[number])

    def reload(self, number, *, spoilt=False):
        """With the config as it now stands. Gives what the replica logged."""
        self._write_config("[" * spoilt)
        return reload(self.replicas[number])

    def close(self):
        for number in range(REPLICAS):
            self._retire(number)
        self.proxy.close()

    def _draw_job(self, number, kind):
        remote, mixed = self.dice.random() < 0.5, self.dice.random() < 0.3
        named = number % 2 == 1
        make = BatchingJob if kind.batching else Job
        return make(
            number, kind, self.dice, self._root, self._bucket, remote=remote, named=named, mixed=mixed
        )

    def _begin(self, job):
        self.say(f"  {job.name} begins: {job.description}")
        self._waiting.remove(job)
        self.jobs.append(job)
        job.begin(self.addresses, self._calm_address)
        job.take(1)
        return job

    def _write_config(self, ending=""):
        lines = [folder.config() for job in self._planned for folder in job.folders]
        lines += [f'datasets.spare{number}.source = "calm"\n' for number in range(self.spare_datasets)]
        (config := self._root / "server.toml").write_text("".join(lines) + ending)
        return config

    def _serve(self, number, address):
        config = self._write_config()
        # Replica 0 has too little memory to keep the data, so it goes back to storage again and again.
        flags = (
            ["--memory", "1M"] if number == 0 else ["--memory", "256M", "--cache-dir", self._root / "cache"]
        )
        flags += ["--config", config, "--allow", self._root, "--allow", self._bucket.uri, *DIRECT]
        return ServerProcess(*flags, listen=address, env={"AWS_ENDPOINT_URL": self.proxy.endpoint})

    def _retire(self, number):
        self.replicas[number].kill()
        log = self.replicas[number].log()
        assert "Traceback" not in log, f"Replica {number} met a bug:\n{log}"
