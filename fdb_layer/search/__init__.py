"""The index of items by time, which search and the sweeper share. No item has a row in it."""
