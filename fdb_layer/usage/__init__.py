"""Usage, in three tiers, so that a run costs no write of its own.

A round lists its runs in one row of RUNS. Many such rows are folded into TALLIES, which count by
function and hour for a 256th of the accounts each. An hour that is over goes to the LEDGER.

Usage stays in the database where the run ended, so a move copies none. A reader asks them all.
"""
