"""The HAL's objects, free of gRPC and protobuf."""
