"""The service that leases work from the databases to executors, and maintains them.

Private: the public names are those of `fairlane` and `fairlane.testing`.
"""
