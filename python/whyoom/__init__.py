"""Find out why a PyTorch program leaks or runs out of memory."""
