"""Arrow Flight, for clients with no Batchwire.

`do_get` reads the `tickets`, and drives an ordinary stream. `describing` tells clients what there is to read,
and gives them tickets. `encoding` turns chunks into Flight's messages, and `bad_rows` enforces `max_bad`.
"""
