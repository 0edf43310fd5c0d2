"""gRPC servicers. Each method converts, calls the device and converts back."""
