"""The compiler from a Model to a Program, and the engines that run it."""
