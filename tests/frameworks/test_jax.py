"""`output="jax"`, and a batch as a pytree. JAX is set up once a process, so jax_jobs.py checks them."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from tests.safety.processes import Trainer
from tests.support.servers import free_port
from tests.support.tables import write

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")]


@pytest.fixture
def run(tmp_path, shared_server):
    numbers = np.arange(61)
    columns = {
        "n": numbers,
        "x": pa.FixedSizeListArray.from_arrays(numbers.repeat(3).astype("f4"), 3),
        "big": numbers << 32,
        "huge": numbers * 1e300,
        "bigs": [[n << 32] for n in range(61)],
        "list": [[n] * (n % 3) for n in range(61)],
        "maybe": [n if n % 2 else None for n in range(61)],
    }
    path = write(tmp_path / "a.parquet", columns)

    def run(job, *each):
        command = [
            sys.executable,
            "-P",
            Path(__file__).with_name("jax_jobs.py"),
            job,
            path,
            shared_server.address,
        ]
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        options = {"env": env | {"JAX_PLATFORMS": "cpu"}, "stdout": subprocess.PIPE, "text": True}
        processes = [subprocess.Popen([*command, *arguments], **options) for arguments in each]
        try:
            return [process.communicate(timeout=120)[0].split()[-1:] for process in processes]
        finally:
            for process in processes:
                process.kill()

    return run


def test_a_sharded_jitted_step_on_four_devices(run):
    assert run("devices", []) == [["done"]]


def test_a_script_that_ends_in_mid_epoch_exits_with_its_own_status(tmp_path, server):
    path = write(tmp_path / "a.parquet", {f"c{n}": np.zeros(20_000, np.float32) for n in range(200)})
    code = """
        import jax
        mesh = jax.sharding.Mesh(jax.devices(), ["data"])
        device = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
        batches = iter(Loader(path, 64, output="jax", device=device, server=server))
        print(len(next(batches)))
    """
    env = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=8"}
    with Trainer(code, server, env=env, path=str(path)) as trainer:
        assert trainer.finish() == "200"


def test_a_sharded_jitted_step_on_two_processes(run):
    coordinator = f"127.0.0.1:{free_port()}"
    assert run("processes", [coordinator, "0"], [coordinator, "1"]) == [["done"]] * 2
