"""Google Cloud Storage (`gcs`) and Azure Blob Storage (`azure`), which `store` reaches through obstore."""
