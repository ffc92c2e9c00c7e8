"""Notices a file's sound and its frames being taken from different moments by chance."""

from batchwire import DataError, ops
from batchwire._shared.data.accept import how_to_accept
from batchwire_server.ops.stage import OpInput


def _is_random(op: ops.Audio | ops.Video) -> bool:
    return op.crop == "random" if isinstance(op, ops.Audio) else bool(op.fps and op.start == "random")


def refuse_unsynchronised(op: ops.Audio | ops.Video, given: OpInput) -> None:
    """Each op draws for itself, so a random start in either would part it from the other."""
    for later in given.later if op.into and "independent_crops" not in given.accept else ():
        if not isinstance(later, ops.Audio | ops.Video) or type(later) is type(op):
            continue
        if later.column == op.column and (_is_random(op) or _is_random(later)):
            raise DataError(
                f"The Audio and the Video of {op.column!r} do not share a random start, so the sound would "
                'not go with the frames. Pass start=0 with crop="start", or "center" to both. '
                f"{how_to_accept('independent_crops')}"
            )
