def rows(*a): return []
