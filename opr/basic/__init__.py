"""The small operators that composed algorithms are built from."""
