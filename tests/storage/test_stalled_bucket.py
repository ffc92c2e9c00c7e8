"""A bucket that stops answering holds up its own jobs, and no others."""

import contextlib
import threading

import numpy as np

from batchwire import Error, Loader, Server, Shuffle
from tests.support.proxy import Proxy
from tests.support.servers import eventually


def test_a_stalled_bucket_does_not_stop_another(s3, bucket, serve, tmp_path):
    rows = np.arange(120 * 256 * 1024, dtype=np.int32).reshape(120, 256, 1024)
    s3.client.create_bucket(Bucket="stalling")
    for number, shard in enumerate(rows):
        np.save(path := tmp_path / "0.npy", shard)
        s3.client.put_object(Bucket="stalling", Key=f"{number}.npy", Body=path.read_bytes())
    healthy = bucket.put(path)

    def wait_in_vain(loader):
        with contextlib.suppress(Error):
            next(iter(loader))

    with Proxy(s3.endpoint) as proxy:
        process = serve(
            "--allow", "s3://stalling", "--memory", "256M", env={"AWS_ENDPOINT_URL": proxy.endpoint}
        )
        shuffle, server = Shuffle(window_rows=120 * 256), Server(process.address, timeout_s=20)
        with Loader(
            "s3://stalling", 512, shuffle=shuffle, server=Server(process.address, timeout_s=2)
        ) as stuck:
            assert len(stuck) == 60
            proxy.stalled_prefix = "/stalling/"
            (waiting := threading.Thread(target=wait_in_vain, args=(stuck,))).start()
            eventually(lambda: proxy.stats()["stall"] >= 8)
            with Loader(healthy, 256, server=server) as loader:
                assert (next(iter(loader))["data"] == rows[-1]).all()
            waiting.join()
