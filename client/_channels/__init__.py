"""Direct channels: their sockets, the pool that a session keeps of them, and shared memory."""
