"""Gets chunks from a server, through its failures and restarts. It knows nothing of epochs or batches.

A `Call` (`calls`) runs on a thread of its own, and is retried until it succeeds or times out. It asks
`replicas`, or the `embedded` server, for an `Endpoint` (`channels`) to connect to. A `watchdog` notices if
that server freezes, and `forks` closes the connection around `os.fork`.

A `Feed` (`feed`) is the call that reads. It receives over one of the `links`, and lends the trainer
`buffers`. `direct` finds the port for one of those links. The `balancer` moves a feed to a less busy replica.
"""
