"""The options that the benchmarks of cold data share."""

import shutil
import signal

from benchmarks.harness import say


def parse_arguments(parser):
    parser.add_argument("--rounds", type=int, default=3, help="timed passes in each median (default 3)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of shards")
    parser.add_argument("--keep", action="store_true", help="leave the data on disk for the next run")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not arguments.scale > 0:
        parser.error("--rounds and --scale must be above 0.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that servers and data go too
    return arguments


def can_run(name, *, s3):
    """S3 needs MinIO, since moto would hold the objects in memory, and is slower than any reader."""
    if s3 and not shutil.which("minio"):
        say(f"{name} is left out, because minio is not on PATH.")
        return False
    return True
