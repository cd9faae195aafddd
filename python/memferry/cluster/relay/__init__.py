"""Unchanged OpenCL programs on another machine's devices: PoCL-Remote, with compression on the link.

    program, PoCL-Remote -- `near` == the link == `far` -- pocld, the devices

Each of PoCL-Remote's connections opens with a `greeting` and then goes through a `tunnel` of its own. `pocl`
holds all that is particular to PoCL. Nothing here needs Dask.
"""
