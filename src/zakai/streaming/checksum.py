"""A checksum of any number of rows, from which one row that differs can be found.

With a hash hᵢ of each row, it holds Σ hᵢ, Σ i hᵢ and Σ tᵢ hᵢ modulo a prime. If two checksums differ by one row, the
ratios of their differences are that row's place and time, as for the syndromes of a Reed–Solomon code.
"""

import struct
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

PRIME = 2**127 - 1


class Checksum(NamedTuple):
    rows: int = 0
    opens: float = 0.0  # the t of the first
    total: int = 0
    by_place: int = 0
    by_time: int = 0  # with the bits of t as a whole number

    def added(self, t: np.ndarray, cells: np.ndarray) -> "Checksum":
        """With further rows: their times (rows,) and their cells (rows, columns)."""
        rows, opens, total, by_place, by_time = self
        table = np.column_stack([t, cells]) + 0.0  # one kind of zero, and below one kind of NaN
        table = np.where(np.isnan(table), np.inf, table).astype("<f8", "C")
        contents, times = table.view(f"V{8 * table.shape[1]}").ravel().tolist(), table.view("<u8")[:, 0].tolist()
        for content, bits in zip(contents, times, strict=True):
            hashed, rows = int.from_bytes(blake2b(content, digest_size=16).digest()), rows + 1
            total, by_place, by_time = total + hashed, by_place + rows * hashed, by_time + bits * hashed
        opens = opens if self.rows or not rows else float(t[0])
        return Checksum(rows, opens, total % PRIME, by_place % PRIME, by_time % PRIME)

    def difference(self, other: "Checksum") -> tuple[int | None, float | None]:
        """Of checksums whose totals differ: the place, from 1, if one row has changed, and the t if one time's have."""
        inverse = pow(self.total - other.total, -1, PRIME)
        place, bits = ((a - b) * inverse % PRIME for a, b in zip(self[3:], other[3:], strict=True))
        t = struct.unpack("<d", bits.to_bytes(8, "little"))[0] if bits < 2**64 else None
        return place if self.rows == other.rows and 0 < place <= self.rows else None, t
