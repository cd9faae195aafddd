"""Arrays on devices, and the protocols by which they pass to and from other libraries."""
