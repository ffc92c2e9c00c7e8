"""What an operator tells `batchwire serve`, by flags and a TOML file. It is all checked before use.

`loading` makes the `Config`, from the top-level `options` and the tables of `datasets`. `tables` reads TOML
or JSON with errors that say where.
"""
