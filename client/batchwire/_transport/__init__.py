"""Getting chunks from some server, whatever happens to it. It knows nothing of epochs or batches.

A `Call` (`calls`) runs on a thread of its own, and is made again until it succeeds or times out. A `Feed` is
the call that reads. It asks `replicas`, or the `embedded` server, where to connect, receives over one of the
`links`, and lends the trainer `buffers`. `direct` finds the port for one of those links. `forks` closes it
all around `os.fork`. A feed's `balancer` moves it to a replica with fewer streams, as `evening` advises.
"""
