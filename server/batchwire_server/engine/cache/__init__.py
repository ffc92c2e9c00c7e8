"""Decoded blocks, and the memory budget that they and all else must keep to.

`blocks` is the cache itself. A block is loaded by `decoding`, and kept as `parts`: in memory as far as the
`budget` allows, and else in a `spill` file. `op_cache` has what ops keep between epochs, in the memory that
blocks leave. When memory runs short, `idle_streams` are the first to give theirs up.
"""
