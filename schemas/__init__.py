"""Data and the pure rules on it. Nothing here uses a thread, a clock or I/O.

Private: the public names are those of `fairlane` and `fairlane.testing`.
"""
