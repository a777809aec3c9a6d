"""Live operation: the event loop, the single writer that changes the cluster, and handing it back."""
