"""A finisher: the child of a trainer that runs a dataset's ops from its first callable Map on.

`batchwire._shared.children.finishing` says why. `process` answers the trainer's process. `finishing` binds
the ops and makes chunks, with the engine's own classes, of the rows that `received` presents as a source.
"""
