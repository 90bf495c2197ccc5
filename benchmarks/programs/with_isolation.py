"""An executor whose handler runs in child processes."""

from benchmarks.programs.common import recorder, setting
from benchmarks.programs.workloads import FUNCTIONS
from fairlane import Executor

executor = Executor(concurrency=int(setting("CHILDREN")), grace=1)
record = recorder()


@executor.function(*FUNCTIONS, isolate=True)
def noop(item):
    record(item.data)
