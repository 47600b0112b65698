"""What operators mean. Private: import these names from `oprkit`."""
