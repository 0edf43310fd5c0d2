"""A model as a graph: its validation, its export, and the builder."""
