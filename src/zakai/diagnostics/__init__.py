"""Whether the model fits, how wrong an approximate filter is, and how fast a filter forgets."""
