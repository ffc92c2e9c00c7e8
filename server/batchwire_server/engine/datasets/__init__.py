"""From a request's description to a `Snapshot`, on the threads of the opening pool.

The `catalog` resolves names and grants. The `opener` finds the files, opens a reader, selects rows and binds
the ops, which makes an `OpenDataset`. `identity` says whether two openings found the same thing, and
`snapshot_cache`, helped by a `census`, finds a running job's snapshot again when it reconnects.
"""
