"""S3's error answers and its other kinds of bucket, as AWS documents them."""

import io
import os
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import DataError, Denied, Loader, NotFound
from tests.support.aws import ACCOUNT, Aws
from tests.support.aws_data import counting, failure, npy, put_shards, values
from tests.support.servers import BATCHWIRE, ServerProcess

pytestmark = pytest.mark.filterwarnings("ignore:.*look like one sample")

DIRECTORY = "fast--use1-az4--x-s3"
ARN = f"arn:aws:s3:eu-west-1:{ACCOUNT}:accesspoint"
SSE_C = (
    "The object was stored using a form of Server Side Encryption. The correct parameters must be provided."
)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    buckets = ["data", "paid", "far", DIRECTORY, f"{ARN}/team", f"{ARN}:team", f"{ARN}/narrow/open"]
    buckets += [f"arn:aws:s3::{ACCOUNT}:accesspoint/many.mrap", "arn:aws:s3:::data"]
    allowed = [tmp_path_factory.getbasetemp(), *(f"s3://{bucket}" for bucket in buckets)]
    with Aws() as aws:
        aws.access_points = dict.fromkeys(["team", "team2", "narrow"], "behind")
        aws.regions = {"behind": "eu-west-1", "far": "ap-south-1"}
        aws.requester_pays = {"paid"}
        arguments = [word for prefix in allowed for word in ("--allow", prefix)]
        with ServerProcess(*arguments, env=aws.environment() | aws.issue().variables) as server:
            assert values(server, put_shards(aws)) == counting()  # so "data" is read directly from now on
            yield aws, server


@pytest.fixture
def aws(running):
    for settings in running[0].refusals, running[0].omit, running[0].counts:
        settings.clear()
    return running[0]


@pytest.fixture
def server(running):
    return running[1]


@pytest.fixture(params=["data", DIRECTORY], ids=["direct", "boto3"])
def either_bucket(request):
    return request.param


@pytest.mark.parametrize(
    ("status", "code", "text", "kind", "cure"),
    [
        (400, "InvalidRequest", SSE_C, DataError, "SSE-C"),
        (400, "KMS.DisabledException", "", Denied, "Enable the key"),
        (400, "KMS.KMSInvalidStateException", "", Denied, "pending deletion"),
        (400, "KMS.NotFoundException", "", Denied, "another key"),
        (400, "KMS.InvalidKeyUsageException", "", Denied, "KMS key"),
        (400, "InvalidArgument", "", Denied, "AWS CLI"),
        (403, "RequestTimeTooSkewed", "", Denied, "clock"),
        (501, "NotImplemented", "", Denied, "AWS CLI"),
    ],
)
@pytest.mark.parametrize("name", ["", "/part-0.npy"], ids=["listed", "named"])
def test_a_permanent_refusal_fails_at_once_with_its_cause(
    aws, server, either_bucket, name, status, code, text, kind, cure
):
    uri = put_shards(aws, either_bucket, 1)
    aws.refuse("GetObject", status, code, text)
    if name:
        aws.refuse("HeadObject", status, code)
    message = failure(server, uri + name, kind)
    assert all(part in message for part in (f"{uri}/part-0.npy", code, cure))
    assert "region" not in message
    assert aws.counts["GetObject"] <= 2  # a 403 from a directory bucket gets one new session


@pytest.mark.parametrize("code", ["KMS.ThrottlingException", "ThrottlingException", "RequestTimeout"])
@pytest.mark.parametrize("operation", ["GetObject", "ListObjectsV2"])
def test_a_400_that_may_pass_is_retried(aws, server, either_bucket, operation, code):
    aws.refuse(operation, 400, code, times=2)
    assert values(server, put_shards(aws, either_bucket)) == counting()
    assert next(aws.refusals[operation], None) is None


@pytest.mark.parametrize("name", ["", "/part-0.npy"])
def test_a_wrong_region_is_named(aws, server, name):
    assert "region" in failure(server, put_shards(aws, "far") + name, Denied)


def test_error_answers_keep_their_connection(aws, server):
    assert values(server, put_shards(aws) + "/part-0.npy") == counting(1)
    aws.counts.clear()
    aws.refuse("HeadObject", 503, "SlowDown", times=2)
    aws.refuse("GetObject", 503, "SlowDown", times=3)
    assert values(server, put_shards(aws) + "/part-0.npy") == counting(1)
    assert aws.counts["direct"] >= 7
    assert aws.counts["connections"] == 0


@pytest.mark.parametrize("name", ["", "/part-0.npy"])
def test_a_length_that_a_head_or_listing_leaves_out_is_asked_for(aws, server, either_bucket, name):
    uri = put_shards(aws, either_bucket)
    aws.objects[either_bucket][uri.rpartition("/")[2]] = b""  # marks the folder, and has no first byte
    aws.omit |= {"HeadObject", "ListObjectsV2"}
    assert values(server, uri + name) == counting(1 if name else 3)


def test_an_object_whose_length_nothing_gives_is_an_error(aws, server):
    aws.omit |= {"HeadObject", "GetObject"}
    assert "Content-Length" in failure(server, put_shards(aws) + "/part-0.npy", DataError)


@pytest.mark.parametrize(
    "source", ["d/part-*.parquet", "d/part-?*", "e/day=*/p*.parquet", "e", "e/**/*.parquet"]
)
def test_a_directory_bucket_gives_a_globs_shards_in_order(aws, server, source):
    for number in range(12):
        out = io.BytesIO()
        pq.write_table(pa.table({"data": range(number * 10, number * 10 + 10)}), out)
        for key in f"d/part-{number}", f"d/other-{number}", f"d/x/part-{number}", f"e/day={number}/part":
            aws.objects[DIRECTORY][f"{key}.parquet"] = out.getvalue()
    assert values(server, f"s3://{DIRECTORY}/{source}") == counting(12)
    assert aws.counts["CreateSession"] <= 1


@pytest.mark.parametrize(("status", "code"), [(400, "ExpiredToken"), (403, "AccessDenied")])
def test_a_directory_buckets_rejected_session_is_replaced_once(aws, server, status, code):
    with Loader(put_shards(aws, DIRECTORY, 20), 200, shuffle=False, server=server.address) as loader:
        len(loader)
        aws.revoke(status, code, kind="SESSION")
        aws.counts.clear()
        assert [batch["data"].tolist() for batch in loader] == [counting(20)]
    assert aws.counts["CreateSession"] == 1


def test_a_refused_session_names_the_right_that_is_missing(aws, server):
    aws.revoke(kind="SESSION")
    aws.refuse("CreateSession", 403, "AccessDenied")
    assert "s3express:CreateSession" in failure(server, put_shards(aws, DIRECTORY), Denied)


def test_requester_pays_is_hinted_at_and_then_works(aws, server, serve):
    uri = put_shards(aws, "paid")
    for source in uri, f"{uri}/part-0.npy":
        assert "BATCHWIRE_S3_REQUESTER_PAYS=1" in failure(server, source, Denied)
    env = aws.environment() | aws.issue().variables | {"BATCHWIRE_S3_REQUESTER_PAYS": "1"}
    paying = serve("--allow", "s3://paid", env=env)
    aws.counts.clear()
    assert values(paying, f"{uri}/part-0.npy") == counting(1)
    assert aws.counts["HeadObject"] == 1
    assert values(paying, uri) == counting()
    assert aws.counts["direct"] > 3


@pytest.mark.parametrize("point", [f"{ARN}/team", f"{ARN}:team"])
@pytest.mark.parametrize(("name", "shards"), [("", 3), ("/", 3), ("/part-[01].npy", 2), ("/part-0.npy", 1)])
def test_an_access_point_is_read_like_a_bucket(aws, server, point, name, shards):
    uri = put_shards(aws, "behind").replace("behind", point)
    assert values(server, uri + name) == counting(shards)
    assert aws.counts["direct"]


def test_a_whole_access_point_and_a_glob_at_its_top_are_read(aws, server):
    aws.objects["behind"] = {"a.npy": npy(0), "b.npy": npy(10)}
    for name in "", "/", "/*.npy":
        assert values(server, f"s3://{ARN}/team{name}") == counting(2)


def test_a_grant_covers_one_access_point_or_one_folder_of_it(aws, server):
    aws.objects["behind"] = {"open/a.npy": npy(0), "shut/a.npy": npy(10)}
    assert values(server, f"s3://{ARN}/narrow/open") == counting(1)
    aws.counts.clear()
    for path in "team2/open", "team*/open", "narrow", "narrow/shut", "narrow/*/a.npy", "narrow/open/../shut":
        assert "--allow" in failure(server, f"s3://{ARN}/{path}", Denied)
    assert "--allow" in failure(server, "s3://behind/open", Denied)
    assert not aws.counts


def test_an_arn_that_cannot_be_used_says_why(server):
    assert "accesspoint/NAME" in failure(server, "s3://arn:aws:s3:::data/a.npy", NotFound)
    if not pytest.importorskip("botocore.compat").HAS_CRT:
        assert "botocore[crt]" in failure(
            server, f"s3://arn:aws:s3::{ACCOUNT}:accesspoint/many.mrap/a", Denied
        )


@pytest.mark.slow
def test_an_access_point_works_in_a_manifest_and_the_disk_cache(tmp_path, aws, serve):
    uri, manifest = put_shards(aws, "behind").replace("behind", f"{ARN}/team"), tmp_path / "shards.json"
    env = aws.environment() | aws.issue().variables
    index = [BATCHWIRE, "index", uri, "-o", manifest]
    subprocess.run(index, env=os.environ | env, check=True, capture_output=True)
    arguments = "--allow", f"s3://{ARN}/team", "--cache-dir", tmp_path / "cache"
    assert values(serve(*arguments, env=env), manifest) == counting()
    aws.counts.clear()
    assert values(serve(*arguments, env=env), manifest) == counting()
    assert not aws.counts["GetObject"]
