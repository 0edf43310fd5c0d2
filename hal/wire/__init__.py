"""To and from protobuf: framing, the short form of executions, and the model file."""
