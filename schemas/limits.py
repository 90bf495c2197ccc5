"""Limits that hold at every entrance and on every engine."""

MAX_DATA_BYTES = 512 * 1024
MAX_SCHEDULE_DATA_BYTES = 16 * 1024  # it is stored with the schedule, and logged with each tick
MAX_DATA_DEPTH = 64
MAX_NAME_BYTES = 256
MAX_TAGS = 5
MAX_REQUEST_EVENTS = 100_000
MAX_REQUEST_BYTES = 32 * 1024 * 1024

# Under Kafka's default of 1 MiB a record, with room for the largest event and an envelope.
MAX_RECORD_BYTES = 900_000

MAX_LEASES = 10_000
MAX_RESULTS = 100_000
MAX_WAIT_SECONDS = 60
MAX_TTL_SECONDS = 86_400
MAX_DELAY_SECONDS = 100 * 365 * 86_400
MAX_ERROR_CHARS = 1_000
MAX_PRIORITY = 5  # and its negative is the lowest
MAX_RESULT_BYTES = 64 * 1024
MAX_PROGRESS_BYTES = 4 * 1024

# The buckets of the histogram of waits, in seconds.
WAIT_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)
