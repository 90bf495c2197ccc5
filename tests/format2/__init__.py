"""A stored installation in format version 2, which every later version must open."""
