"""What every method shares: the interfaces, the pass over the data, and the loop that refines to a tolerance.

Nothing here names a solver.
"""
