"""The handler's side of workflows.

`run.py` has what a handler calls. `conductor.py` decides when each of those calls goes on, and
when the run parks. `channel.py` carries many runs' steps to the service in one request.
"""
