"""The audit: a search for mass that a grid or particles never saw, and so could not count in their error.

`auditor` has the loop. `features` and `missed` look for narrow features, `gaussian_sum` and `modes` for modes that were
dropped while they were faint, and `online` does both for a stream.
"""

from zakai.solvers.audit.auditor import audited

__all__ = ["audited"]
