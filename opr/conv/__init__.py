"""What convolution and its formats mean."""
