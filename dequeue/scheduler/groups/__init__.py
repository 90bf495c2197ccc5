"""Groups: counting their members' ends, and letting their `then` items start.

The truth is in the items' records. What is here is derived from each record as it is written, so
a move or a replay copies none of it: the new database counts the records that it is given. For
that, a member's marker is kept for as long as its group is.
"""
