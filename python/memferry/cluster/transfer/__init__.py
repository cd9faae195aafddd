"""Compressed, pipelined transfers of arrays between a Dask client and its workers."""

from memferry.cluster.transfer.client import Rows, Transfers, WorkerLost, compress_dask, on_device, on_host

__all__ = ["Rows", "Transfers", "WorkerLost", "compress_dask", "on_device", "on_host"]
