"""Open and Read. `calls` does the work, for gRPC (`servicer`) and for the `shared_memory` socket alike."""
