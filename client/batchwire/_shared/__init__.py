"""The client's lowest layer, which the server imports too. It imports pyarrow only where it must.

`data`, `spec`, `stepping` and `position` describe what to read, and `server` and `addresses` from where.
`data_messages` and `wire` turn that into messages, `frames` turns messages into checked bytes, and `version`
and `errors` cross the wire with them. `columns` holds the one conversion between Arrow and numpy.

`user_code`, `finishing`, `children` and `memfd` are for running users' Python in other processes. `ranks`
detects the job's ranks, `bad_rows` enforces `max_bad`, `stages` and `progress_bar` report on the work, and
`checks` validates arguments.
"""
