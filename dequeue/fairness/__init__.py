"""Choosing whose work runs next. All of it is in memory."""
