"""The front's side of the engine processes: starting, measuring, stopping and replacing them."""
