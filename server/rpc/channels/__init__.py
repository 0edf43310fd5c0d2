"""Direct channels: a burst's frames on a plain socket, opened with a ticket from a gRPC session."""
