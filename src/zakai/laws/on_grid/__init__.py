"""Laws that are known on nodes."""
