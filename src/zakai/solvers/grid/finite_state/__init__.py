"""The forward algorithm, for a Markov chain of whole numbers."""
