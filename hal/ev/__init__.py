"""The EV tensor ABI and the CVU stage."""
