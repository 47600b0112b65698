"""A tiny instance of any model type that Transformers lists, inputs for it, and its comparison with eager."""
