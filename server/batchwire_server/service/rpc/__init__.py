"""The calls that loaders and commands make. `calls` does the work for every transport.

`servicer` is gRPC's side of it. `shared_memory` and `direct` serve Reads on `sockets` of their own.
`failures` turns exceptions into what a client is told.
"""
