"""How far an approximate filter is from the optimal one."""
