"""The parts of a URL that may be secret, for the client. The server has `storage.without_secrets`."""

import re

_PASSWORD = re.compile(r"(https?://)[^/?#]*@", re.IGNORECASE)
_QUERY = re.compile(r"(https?://[^?]*)\?.*", re.IGNORECASE | re.DOTALL)
_SIGNATURE = re.compile(r"(://.*?)\?(?:[^?]*[&-])?(?:sig|signature)=.*", re.IGNORECASE | re.DOTALL)
"""In a store's URI, any other question mark is a glob's."""


def redacted(text: str) -> str:
    """A text with no password in its URLs, and cut off at the first one's query or signature."""
    for secret in _PASSWORD, _QUERY, _SIGNATURE:
        text = secret.sub(r"\1", text)
    return text
