"""What an s3:// URI names: a bucket or an access point, and a key in it."""

import re

# An ARN stands where a bucket's name would, as in the AWS CLI, although it has slashes of its own.
_ACCESS_POINT = re.compile(
    r"arn:[^:/]+:(?:s3|s3express|s3-outposts):[^:/]*:[^:/]*:(?:outpost[:/][^:/]+[:/])?accesspoint[:/][^/]+"
)


def split(uri: str) -> tuple[str, str]:
    """The bucket as boto3 takes it, and the key. `s3://{bucket}/{key}` spells the URI again."""
    path = uri.removeprefix("s3://")
    if arn := _ACCESS_POINT.match(path):
        return arn[0], path[arn.end() + 1 :]
    bucket, _, key = path.partition("/")
    return bucket, key


def is_directory_bucket(bucket: str) -> bool:
    """AWS reserves these endings for directory buckets (S3 Express) and for their access points."""
    return bucket.endswith(("--x-s3", "--xa-s3"))
