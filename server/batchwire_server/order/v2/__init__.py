"""Order version 2, for named mixes. It builds on version 1's pieces, and golden tests hold it still.

`order` is the way in. The client's `Rounds` says which source each draw goes to, and `passes`
which row of that source it is.
"""
