"""The EV engine."""
