"""What attention's kernels share: the host side of the headers here."""
