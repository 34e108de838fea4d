"""How a model's terms carry a state, or many, across a gap."""
