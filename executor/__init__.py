"""What runs in the user's process: it leases items, runs handlers and reports results.

Private: the public names are those of `fairlane` and `fairlane.testing`.
"""
