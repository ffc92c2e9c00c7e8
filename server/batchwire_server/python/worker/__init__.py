"""What runs in a worker process. It must start quickly, so it imports neither gRPC nor the engine.

`main` starts the `worker`, which calls the user's code in the right `surroundings`, turns what that returns
into `values`, and `checking` holds those to the first row's columns. Rows cross to the server as a `parcel`,
over a `channel`; the server imports those two as well.
"""
