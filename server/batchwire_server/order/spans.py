"""What a Read asks for, checked and put in the order's terms."""

from batchwire._shared.data_messages import rules_from
from batchwire._shared.errors import InvalidRequest
from batchwire._shared.version import require_protocol
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits
from batchwire_server.order import ORDERS, Order, SpanSteps, Stepping


def stepping_of(start: pb.Start) -> Stepping:
    require_protocol("client", start.data.protocol, start.data.release)
    if not start.batch_size or start.rank >= start.world_size:
        raise InvalidRequest("A Read needs a batch_size of at least 1, and a rank below its world_size.")
    stepping = Stepping(
        batch_size=start.batch_size,
        batches_per_step=start.batches_per_step or 1,
        rank=start.rank,
        world_size=start.world_size,
        drop_last=start.last_step == pb.LAST_STEP_DROP,
        pad_last=start.last_step == pb.LAST_STEP_PAD,
        rules=rules_from(start.rules),
    )
    limits.enforce(
        stepping.global_step,
        limits.STEP_ROWS,
        "Rows in one step, on all ranks",
        "Lower batch_size.",
    )
    return stepping


def order_of(start: pb.Start) -> type[Order]:
    if start.order_version not in ORDERS:
        raise InvalidRequest(
            f"The client asks for order version {start.order_version}, and this server has "
            f"{', '.join(map(str, ORDERS))}."
        )
    return ORDERS[start.order_version]


def steps_of(span: pb.Span, order: Order, stepping: Stepping, seed: int) -> SpanSteps:
    if span.HasField("picks"):
        _check_picks(span.picks, order)
        steps = order.picks(span, stepping)
    else:
        walk = span.walk
        limits.enforce(walk.lanes, limits.LANES, "Lanes", "Set lanes to fewer.")
        if not walk.lanes or max(walk.lanes * walk.lane_rows, walk.position) > order.rows:
            raise InvalidRequest(
                f"A span needs a walk whose lanes and position lie within {order.rows:,} rows."
            )
        if walk.first_draw < (-walk.position if walk.HasField("remix") else 0):
            raise InvalidRequest("A walk cannot begin before its mix's first draw.")
        steps = order.walk(span, stepping, seed)
    if not steps.count:
        raise InvalidRequest("A span must have a step to serve.")
    return steps


def _check_picks(picks: pb.Picks, order: Order) -> None:
    rows, batch_rows = picks.rows, picks.batch_rows
    limits.enforce(
        len(rows), limits.STEP_ROWS, "Rows that a sampler chose for one step", "Use smaller batches."
    )
    if order.weights:
        raise InvalidRequest("A mix has no row numbers of its own, so it cannot take a batch_sampler.")
    if sum(batch_rows) != len(rows) or 0 in batch_rows or max(rows, default=0) >= order.rows:
        raise InvalidRequest(f"A sampler's batches must each have a row, with numbers below {order.rows:,}.")
