"""Plays one history, and prints it as it goes. It forks, so it has a process of its own."""

import faulthandler
import os
import random
import sys
import warnings
from pathlib import Path

import boto3

from tests.histories.events import EVENTS
from tests.histories.world import World
from tests.support.internals import balancer
from tests.support.s3 import Prefix

HUNG_S = 240


def play(seed, root, prefix, calm_address):
    dice, bucket = random.Random(seed), Prefix(boto3.client("s3"), prefix)
    events = [event for event, times in EVENTS.items() for _ in range(times)]
    dice.shuffle(events)
    world = World(dice, root, bucket, os.environ["AWS_ENDPOINT_URL"], calm_address)
    try:
        world.train(1)
        for event in events:
            world.say(event.__name__)
            event(world)
            world.train(dice.randint(1, 9))
        for job in list(world.jobs):
            world.end(job, "the history is over")
        world.say(f"S3 saw {dict(world.proxy.stats())}")
    finally:
        world.close()


if __name__ == "__main__":
    faulthandler.dump_traceback_later(HUNG_S, exit=True)
    warnings.simplefilter("error", UserWarning)  # a false alarm is a failure too
    warnings.filterwarnings("ignore", "The shuffle is weak")
    balancer.TICK_S = 0.3  # so that streams move all through the history
    seed, root, prefix, calm_address = sys.argv[1:]
    play(int(seed), Path(root), prefix, calm_address)
