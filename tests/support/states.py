"""A state as the first release would have saved it."""

_KEYS = (
    "order_version rows seed shuffle batch_sampler epoch position step finished lanes lane_rows global_batch "
    "block_rows window_rows coarse"
)


def as_version_1(state):
    fingerprint = {part: state[f"{part}_fingerprint"] for part in ("data", "filter", "pack", "weights")}
    return {"version": 1, "fingerprint": fingerprint, **{key: state[key] for key in _KEYS.split()}}
