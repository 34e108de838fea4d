"""How many steps go in one call of a compiled program."""

CHUNKS = (8, 64, 512, 4096, 32768)
"""Steps are padded to one of a few lengths, so that one more row compiles nothing new."""


def chunk_length(most: float) -> int:
    """The longest of the `CHUNKS` that has at most so many steps, or else the shortest."""
    return max((length for length in CHUNKS if length <= most), default=CHUNKS[0])


def chunk_within(entries: float, each: int) -> int:
    """The length of a chunk whose steps, with `each` numbers, hold no more than `entries` in all."""
    return chunk_length(min(entries / each, CHUNKS[-2]))


def chunk_for(steps: int, longest: int) -> int:
    """The chunks' length for so many steps. Padding to 64, or to twice their number, costs less than more calls."""
    return min(chunk_length(max(CHUNKS[1], 2 * steps)), longest)
