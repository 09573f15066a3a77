"""`hyperqueue_tasks.py TASKS SLOTS`: the seconds that HyperQueue takes over so many no-op tasks.

It keeps no journal and no output, and starting its server is not counted. That server listens on
every interface, so run this with only loopback.
"""

import os
import sys
import tempfile
import time

import hyperqueue
from hyperqueue.cluster import WorkerConfig


def seconds_for(tasks: int, slots: int) -> float:
    job = hyperqueue.Job()
    for _ in range(tasks):
        job.program(["true"], stdout=None, stderr=None)
    with hyperqueue.LocalCluster(worker_config=WorkerConfig(cores=slots)) as cluster:
        client, began = cluster.client(), time.monotonic()
        if not client.wait_for_jobs([client.submit(job)]):
            sys.exit("a task failed")
        return time.monotonic() - began


if __name__ == "__main__":
    # The server describes itself on stdout, which is for the figure alone.
    with os.fdopen(os.dup(1), "w") as result, tempfile.TemporaryDirectory() as folder:
        os.dup2(2, 1)
        os.chdir(folder)
        print(seconds_for(*map(int, sys.argv[1:])), file=result)
