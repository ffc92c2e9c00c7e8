"""Shards on the mock of AWS, and ways to check what a server makes of them."""

import io
import uuid

import numpy as np
import pytest

from batchwire import Server
from tests.support.aws import SECRET
from tests.support.reading import read_all

SHARD_ROWS = 10


def npy(first):
    out = io.BytesIO()
    np.save(out, np.arange(first, first + SHARD_ROWS))
    return out.getvalue()


def put_shards(aws, bucket="data", count=3):
    """Writes shards that count up from 0, in a folder that no server has cached. Returns its URI."""
    folder = uuid.uuid4().hex
    for number in range(count):
        aws.objects[bucket][f"{folder}/part-{number}.npy"] = npy(number * SHARD_ROWS)
    return f"s3://{bucket}/{folder}"


def values(server, source, timeout_s=30):
    return read_all(source, 50, server=Server(server.address, timeout_s=timeout_s))["data"].tolist()


def counting(shards=3):
    return list(range(shards * SHARD_ROWS))


def failure(server, source, kind, timeout_s=30):
    """The message that reading ends in. Neither it nor the server's log may hold a secret."""
    with pytest.raises(kind) as raised:
        values(server, source, timeout_s)
    for text in str(raised.value), server.log():
        assert SECRET not in text
        assert "Signature=" not in text
    return str(raised.value)
