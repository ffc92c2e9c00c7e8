"""A loader's own Python, which goes only to its own child processes.

`naming` gives each object a name for requests to use. The embedded server takes them all. With a shared
server, a `finisher` takes the Map functions, and `finishing_feed` passes each chunk through it.
"""
