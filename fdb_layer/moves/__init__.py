"""The transactions that take an account to another shard or database, by a move or a replay."""
