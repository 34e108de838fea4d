"""How far an approximate filter is from the optimal one: proven bounds, and estimates that need no grid."""
