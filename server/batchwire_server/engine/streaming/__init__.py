"""Serving one Read: from the client's spans and credits to finished chunks, in order.

Each `Stream` has a thread, on which one of the `producers` asks the order for rows, and has a `WindowKeeper`
hold them. A `ChunkBuild` then gathers and transforms them on the engine's pools, into a `Body` that lies in
one of the stream's `segments`. A finisher's producer is in `finishing`.
"""
