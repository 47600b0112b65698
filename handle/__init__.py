"""Devices and memory. Private: import these names from `oprkit`."""
