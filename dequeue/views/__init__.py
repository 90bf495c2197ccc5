"""Read-only views for operators. Each function is one bounded transaction, or a page of one."""
