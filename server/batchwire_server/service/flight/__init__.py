"""Arrow Flight, for clients with no Batchwire. `do_get` reads the `tickets`, and drives an ordinary
stream."""
