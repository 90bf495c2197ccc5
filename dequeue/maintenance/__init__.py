"""Background jobs on a database, one to a file."""
