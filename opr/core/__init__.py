"""The framework that every operator shares."""
