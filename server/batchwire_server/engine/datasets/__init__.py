"""From a request's description to a `Snapshot`, on the threads of the opening pool.

The `catalog` resolves names and grants. The `opener` finds the `files`, opens a reader, selects rows,
composes the source and binds the ops, which makes an `OpenDataset`. `mix_groups` joins a mix's datasets that
are alike. `identity` says whether two openings found the same thing. `snapshot_cache` finds a running job's
snapshot again when it reconnects, helped by its `file_set`, and `revisions` keeps a reload of the config out
of the way.
"""
