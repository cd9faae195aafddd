"""Messages between kernels and between processes."""
