"""The network's side of the server. It translates between messages and the engine, on one asyncio loop.

`rpc` serves loaders, `flight` serves Arrow Flight clients, `auth` says who is calling, `replica` keeps
track of the streams, and `process` starts and stops it all. Nothing slow may run on the loop, since
health checks are answered there.
"""
