"""The trainer's side: which step comes next, and turning what arrives into batches.

A `Loader`'s `cursor` alone holds its position, and the rules by which loops move it. Its `driver` keeps a
`session` for this process and its ranks. The session asks its `schedule` for spans, and submits them to a
feed from `_transport`. The feed's thread has `unpack` cut each chunk into steps, and the `iterator` hands
them over one at a time. `outputs` gives them a framework's form, `saving` has states and pickles, and
`user_code` ships users' Python. `rank_checks` and `peers` stop a job whose ranks would repeat or lose rows.
"""

from batchwire._loader.loader import Loader

__all__ = ["Loader"]  # pickles of format 1 look for it here
