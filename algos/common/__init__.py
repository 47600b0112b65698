"""Code that the algorithms of several operators share."""
