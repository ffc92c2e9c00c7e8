"""What outlives a loader: its `state`, a named mix's part of that (`remixing`), and its `pickles`."""
