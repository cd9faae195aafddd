"""Runs CloudCL's four workloads on a cluster, and checks each against NumPy or DuckDB.

    python cluster_workloads.py [MEGABYTES [SCHEDULER]]

Each one's kernel and Job are in python/memferry/cluster/workloads/.
"""

import sys
import time

import memferry as mf
from memferry.cluster.workloads import downscale, matmul, query, search

size = int(float(sys.argv[1]) * 1e6) if sys.argv[1:] else 64_000_000

with mf.cluster.connect(*sys.argv[2:3]) as cluster:
    for workload in (matmul, query, search, downscale):
        inputs = workload.make(size)
        started = time.perf_counter()
        run = cluster.submit(workload.job(*inputs))
        result = run.result()
        seconds = time.perf_counter() - started
        workload.check(result, *inputs)
        name, devices = workload.__name__.rpartition(".")[2], {done.device for done in run.parts}
        print(f"{name}: correct, in {seconds:.2f} s and {len(run.parts)} parts; devices used: {len(devices)}")
