"""What object stores share: listing and retries (`store`), `ranges`, `answers` and the `disk_cache`."""
