"""One function an operation: a PyTorch reference, and a tuned kernel where it pays."""
