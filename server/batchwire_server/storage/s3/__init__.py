"""S3, and services that speak it.

`store` makes the requests, each try of which goes through `client`: by boto3 at first, and then the cheaper
way in `direct`. `faults` says what a failure means, `credentials` renews rejected keys, and `names` parses
URIs.
"""
