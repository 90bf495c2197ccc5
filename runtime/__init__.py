"""What any process needs: the clock, configuration, threads, logging and the HTTP client.

Private: the public names are those of `fairlane` and `fairlane.testing`.
"""
