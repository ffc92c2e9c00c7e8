"""Batchwire's server. It is run through the `batchwire` command; nothing here is a public API.

docs/architecture.md has the packages in order, and follows a batch through them.
"""

import os

# Arrow reads this as it is imported. Its own allocator keeps tens of MiB for each thread, outside any budget.
os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
