"""Decides who is calling, and with what grant.

`callers` has the interface. A shared server goes by `tokens` and `tls`, whose files `rotation` watches. With
neither, `local_users` lets in only the server's own user.
"""
