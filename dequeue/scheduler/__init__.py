"""Every rule of scheduling, one to a module.

The rules act on a `State`: what a database's owner has in memory. They are given the time and a
round's rows, and have no clock, thread or transaction of their own. `rounds.py` puts them in order.
"""
