"""What every object store shares: globs (`listing`), coalesced requests (`ranges`), retries and the disk
cache."""
