"""The consumers that fetch records from the log and hand them to a processor."""
