"""What runs in a worker process. It must start quickly, so it imports neither gRPC nor the engine.

`main` starts the `worker`, which calls the user's code in the right `surroundings`, turns what that returns
into `values`, and `checking` holds those to the first row's columns. Rows cross to the server as a `parcel`,
over a `channel`; the server imports those two as well.

`generator_search` finds the random generators that the code holds. `held_generators` seeds them for each row,
and `iterable_generators` for each epoch of an iterable, whose items `sharing` divides among the workers.
`global_shuffles` makes those workers shuffle alike by the global generators, which otherwise differ.
"""
