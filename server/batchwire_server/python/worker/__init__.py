"""What runs in a worker process. It must start quickly, so it imports neither gRPC nor the engine.

`main` starts the `worker`, which answers the server's requests by calling the user's code. `process_state`
sets the globals that this code reads. `values` and `nested` convert what it returns, `schema` checks that
against the first row's columns, and `serialization` writes it to shared memory. The server imports `nested`
and `serialization` too. `code_hash` identifies the code, and `sharing` divides an iterable's items.

The other files make random draws repeatable. `row_generators` makes the generator that Map gets for each row.
`generator_search` finds those that the user's object holds. `held_generators` seeds them for each row, and
`iterable_generators` for each epoch of an iterable. `global_shuffles` makes an iterable's workers agree on
the shuffles that use the global generators.
"""
