"""What the attention operators mean."""
