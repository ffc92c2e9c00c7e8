"""With this folder on its PYTHONPATH, a Python process looks up no host name and dials only loopback.

boto3 puts an access point's or a bucket's name before the endpoint's host, so `*.localhost` must resolve.
"""

import socket

_getaddrinfo = socket.getaddrinfo


def _loopback_only(host, *arguments, **options):
    if host not in ("127.0.0.1", "localhost") and not str(host).endswith(".localhost"):
        raise AssertionError(f"a test tried to reach {host!r}")
    return _getaddrinfo("127.0.0.1", *arguments, **options)


socket.getaddrinfo = _loopback_only
