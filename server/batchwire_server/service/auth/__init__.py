"""Who may call: the grant behind a token or a connection (`callers`), from files that may rotate."""
