"""What users call: each function reads its input, runs the engine and wraps the answer."""
