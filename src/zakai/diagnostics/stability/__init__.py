"""How fast a filter forgets: what can be proven of the model, and what can be measured on the data."""
