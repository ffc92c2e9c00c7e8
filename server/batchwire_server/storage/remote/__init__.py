"""What object stores share: listing and retries (`store`), joined requests (`ranges`), `disk_cache`."""
