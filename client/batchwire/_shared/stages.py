"""Where a stream's time goes, and which stage is holding the trainer up."""

from collections.abc import Mapping

STAGES = ("storage", "decode", "ops", "network")
NOTICEABLE_WAIT = 0.05
NEGLIGIBLE_WORK = 0.1

ADVICE = {
    "trainer": "Batches are ready before they are wanted, so the trainer is the limit.",
    "storage": "Reading is the limit. Raise --memory so that the data stays cached, give remote data a "
    "--cache-dir on a local disk, or select fewer columns. The embedded server takes these as "
    "$BATCHWIRE_MEMORY and $BATCHWIRE_CACHE_DIR.",
    "decode": "Decoding and gathering are the limit. Give the server more cores, add replicas, select "
    "fewer columns, or raise --memory ($BATCHWIRE_MEMORY, if embedded) so that blocks stay cached. Give a "
    "Python source more workers.",
    "ops": "The ops are the limit. Give the server more cores or add replicas; store images nearer to the "
    "size used. Give a slow Map more workers, with Map(f, workers=...) or in the server's config; let it "
    "take whole batches with batched=True; or replace it with built-in ops.",
    "network": "Sending is the limit. Run the server beside the trainer, where it uses shared memory, or "
    "send fewer bytes: keep images as uint8 and normalise them on the GPU. If the link is fast, the server "
    "is crowded with other loaders: add replicas.",
}


def slowest_stage(stage_s: Mapping[str, float], *, wait_s: float, elapsed_s: float, transport: str) -> str:
    if wait_s < NOTICEABLE_WAIT * elapsed_s:
        return "trainer"
    # Prefetched batches that fit the sockets' buffers cost the server no time to send, however slow the link.
    if transport == "grpc" and sum(stage_s.values()) < NEGLIGIBLE_WORK * wait_s:
        return "network"
    return max(STAGES, key=stage_s.__getitem__)


class Seconds(dict[str, float]):
    """Time spent, by stage."""

    def add(self, more: Mapping[str, float]) -> None:
        for stage, seconds in more.items():
            self[stage] = self.get(stage, 0.0) + seconds
