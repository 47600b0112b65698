"""Choosing by measurement, and remembering the result."""
