"""What every other package of the server may use. It imports none of them.

`rows`, `layout` and `source` are the terms in which formats, ops and the engine talk to each other. `kernel`
moves the bytes. The rest is plumbing: limits, counters, progress, threads, hashes and registries.
"""
