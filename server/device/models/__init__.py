"""Models: their store, their cache on disk, and those that are served by name."""
