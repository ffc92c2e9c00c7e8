"""Credentials that S3 rejects in the middle of a run, and sources of credentials that fail."""

import hashlib
import json
import os
import subprocess
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from batchwire import Denied, Loader
from tests.support.aws import ACCOUNT, Aws
from tests.support.aws_data import counting, failure, put_shards, values
from tests.support.servers import BATCHWIRE, eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*look like one sample")

ROLE = f"arn:aws:iam::{ACCOUNT}:role/reader"
DIRECTORY = "fast--use1-az4--x-s3"
REJECTIONS = [
    (400, "ExpiredToken"),
    (400, "TokenRefreshRequired"),
    (400, "InvalidToken"),
    (403, "InvalidAccessKeyId"),
]


@pytest.fixture
def aws():
    with Aws() as aws:
        yield aws


@pytest.fixture
def start(aws, serve, tmp_path):
    """Starts a server whose home is tmp_path, with these settings in its profile and its environment."""

    def start(settings="", **variables):
        (tmp_path / "config").write_text(f"[default]\n{settings}\n")
        files = {
            "HOME": str(tmp_path),
            "AWS_CONFIG_FILE": str(tmp_path / "config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"),
        }
        return serve("--allow", f"s3://{DIRECTORY}", env=aws.environment() | files | variables)

    return start


def web_identity(tmp_path):
    (tmp_path / "token").write_text("hush-web-token")
    return f"role_arn = {ROLE}\nweb_identity_token_file = {tmp_path / 'token'}"


def sso(tmp_path):
    url, cache = "https://portal.localhost/start", tmp_path / ".aws/sso/cache"
    cache.mkdir(parents=True)
    token = {"accessToken": "hush-sso-token", "expiresAt": "2999-01-01T00:00:00Z"}
    (cache / f"{hashlib.sha1(url.encode()).hexdigest()}.json").write_text(json.dumps(token))
    return (
        f"sso_start_url = {url}\nsso_region = us-east-1\nsso_account_id = {ACCOUNT}\nsso_role_name = reader"
    )


def process_output(keys):
    return json.dumps(
        dict(zip(("AccessKeyId", "SecretAccessKey", "SessionToken"), keys, strict=True), Version=1)
    )


def read_across(change, aws, server, bucket="data"):
    """Opens many shards, makes the change, and then reads them all at once."""
    with Loader(put_shards(aws, bucket, 20), 200, shuffle=False, server=server.address) as loader:
        len(loader)
        aws.counts.clear()
        change()
        assert [batch["data"].tolist() for batch in loader] == [counting(20)]
    assert aws.counts["GetObject"] > 20


@pytest.mark.parametrize(
    "source",
    [
        "AssumeRoleWithWebIdentity",
        pytest.param("GetRoleCredentials", marks=pytest.mark.slow),
        pytest.param("Container", marks=pytest.mark.slow),
    ],
)
def test_a_rejected_token_is_refreshed_once_for_all_threads(tmp_path, aws, start, source):
    if source == "Container":
        server = start(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"http://127.0.0.1:{aws.port}/container")
    else:
        server = start(sso(tmp_path) if source == "GetRoleCredentials" else web_identity(tmp_path))
    for _ in range(2):
        read_across(aws.revoke, aws, server)
        assert aws.counts[source] == 1
        assert aws.counts["direct"] == aws.counts["GetObject"]


def test_a_rotated_file_is_read_again_whatever_request_meets_the_old_key(tmp_path, aws, start):
    def rotate(status, code):
        aws.revoke(status, code)
        (tmp_path / "credentials").write_text(aws.issue().profile)

    rotate(*REJECTIONS[0])
    server = start()
    read_across(lambda: rotate(*REJECTIONS[0]), aws, server, DIRECTORY)  # boto3 makes these requests
    for status, code in [*REJECTIONS[1:], (403, "AccessDenied")]:
        read_across(lambda: rotate(status, code), aws, server)  # noqa: B023 (called at once)
    for rejection in REJECTIONS[0], REJECTIONS[-1]:
        rotate(*rejection)
        assert values(server, put_shards(aws) + "/part-0.npy") == counting(1)  # begins with a HEAD
    rotate(*REJECTIONS[0])
    assert values(server, put_shards(aws, DIRECTORY) + "/part-0.npy") == counting(1)
    rotate(*REJECTIONS[0])
    assert values(server, put_shards(aws) + "/") == counting()  # begins with a listing


@pytest.mark.slow
def test_a_file_that_is_half_written_for_a_moment_is_waited_for(tmp_path, aws, start):
    file = tmp_path / "credentials"
    file.write_text(aws.issue().profile)
    finish = threading.Timer(0.4, lambda: file.write_text(aws.issue().profile))

    def begin_to_rotate():
        aws.revoke()
        file.write_text("[default]\naws_access_key_id = half\n")
        finish.start()

    read_across(begin_to_rotate, aws, start())
    finish.join()


def test_credentials_that_stay_bad_are_denied_until_they_are_mended(tmp_path, aws, start):
    (tmp_path / "credentials").write_text(aws.issue().profile)
    server, uri = start(), put_shards(aws) + "/part-0.npy"
    aws.revoke()
    message = failure(server, uri, Denied)
    assert "ExpiredToken" in message
    assert "credentials file" in message
    assert aws.counts["GetObject"] <= 6
    (tmp_path / "credentials").write_text(aws.issue().profile)
    assert values(server, uri) == counting(1)


@pytest.mark.slow
def test_sts_is_blamed_for_its_refusal_and_its_passing_faults_are_retried(tmp_path, aws, start):
    (tmp_path / "credentials").write_text(aws.issue().profile.replace("default", "base"))
    server, uri = start(f"role_arn = {ROLE}\nsource_profile = base"), put_shards(aws)
    aws.refuse("AssumeRole", 403, "AccessDenied")
    message = failure(server, uri, Denied)
    assert "STS failed (AssumeRole answered 403 AccessDenied)" in message
    assert "S3" not in message
    assert aws.counts["AssumeRole"] == 1

    aws.refuse("AssumeRole", 400, "Throttling", times=2)
    eventually(lambda: can_read(server, uri))

    def expire_in_an_outage():
        aws.refuse("AssumeRole", 503, "ServiceUnavailable", times=2)
        aws.revoke()

    read_across(expire_in_an_outage, aws, server)
    assert aws.counts["AssumeRole"] == 3


def can_read(server, uri):
    """A refusal is remembered for a moment, so that many threads do not each ask for it."""
    with suppress(Denied):
        return values(server, uri) == counting()
    return False


@pytest.mark.slow
def test_a_long_outage_of_sts_is_blamed_on_it(tmp_path, aws):
    aws.refuse("AssumeRoleWithWebIdentity", 400, "IDPCommunicationError")
    (tmp_path / "config").write_text(f"[default]\n{web_identity(tmp_path)}\n")
    env = os.environ | aws.environment() | {"AWS_CONFIG_FILE": str(tmp_path / "config")}
    ended = subprocess.run([BATCHWIRE, "inspect", put_shards(aws)], env=env, capture_output=True, text=True)
    assert ended.returncode
    assert "STS failed" in ended.stdout + ended.stderr
    assert aws.counts["AssumeRoleWithWebIdentity"] > 1


@pytest.mark.slow
def test_an_ended_sso_session_says_to_log_in(tmp_path, aws, start):
    server = start(sso(tmp_path))
    assert values(server, put_shards(aws)) == counting()
    aws.refuse("GetRoleCredentials", 401, "UnauthorizedException")
    aws.revoke()
    assert "aws sso login" in failure(server, put_shards(aws), Denied)


@pytest.mark.slow
def test_a_credential_process_is_blamed_without_being_quoted_and_is_run_again(tmp_path, aws, start):
    script = tmp_path / "issue.sh"
    script.write_text("echo hush >&2; exit 1")
    server, uri = start(f"credential_process = sh {script}"), put_shards(aws)
    message = failure(server, uri, Denied)
    assert "credential_process failed" in message
    assert "S3" not in message

    def fail_once_and_then_issue():
        aws.revoke()
        script.write_text(f"rm {tmp_path / 'fail'} && exit 1; echo '{process_output(aws.issue())}'")
        (tmp_path / "fail").touch()

    fail_once_and_then_issue()
    assert values(server, uri) == counting()
    read_across(fail_once_and_then_issue, aws, server)


@pytest.mark.slow
def test_botocores_own_failed_refresh_logs_no_secret(tmp_path, aws, start):
    soon = (datetime.now(UTC) + timedelta(minutes=13)).isoformat()  # so each request tries to refresh
    output = json.dumps(json.loads(process_output(aws.issue())) | {"Expiration": soon})
    script = tmp_path / "issue.sh"
    script.write_text(f"echo '{output}'; echo 'echo hush >&2; exit 1' > {script}\n")
    server = start(f"credential_process = sh {script}")
    assert values(server, put_shards(aws)) == counting()
    assert "failed" in server.log()
    assert "hush" not in server.log()
