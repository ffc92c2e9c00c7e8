"""S3, and services that speak it.

`store` makes the requests. Each try goes through `client`: by boto3 at first, and then more cheaply through
`direct`. `errors` explains failures, `credentials` renews rejected keys, and `names` parses URIs.
"""
