"""How many steps go in one call of a compiled program."""

CHUNKS = (8, 64, 512, 4096, 32768)
"""Steps are padded to one of a few lengths, so that one more row compiles nothing new."""
