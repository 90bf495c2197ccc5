"""Shares: choosing whose work runs next, among accounts, environments and functions."""
