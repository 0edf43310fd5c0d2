"""Package `nnhal.v1`: the HAL over gRPC."""
