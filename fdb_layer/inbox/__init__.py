"""The short path for small accounts, on which many accounts' items share a row.

A function's queue costs about ten writes however few items pass through it. So a due item that
nothing narrower than its account can hold back goes into an inbox row, is leased from there into a
shared grant, and completes from that. Whatever else happens to it first moves it into its
function's own queue or grant, where all the other rules apply. Its record is the same either way.
"""
