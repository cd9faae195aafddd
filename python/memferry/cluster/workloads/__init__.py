"""The four workloads of CloudCL's evaluation (Plauth, 2022), as examples of jobs and for the bench.

Each has `make(size, seed)`, which gives inputs of about that many bytes; `job(*inputs, **options)`;
`check(result, *inputs)`, which compares with NumPy or DuckDB; and the kernel's `SOURCE`.
"""
