"""What outlives a loader: its `state`, written by `state_format`, and its `pickles`.

`remixing` has a named mix's part of a state, and `earlier_rules` makes a loader read as the saving job did.
"""
