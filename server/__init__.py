"""The server: start-up and settings here, then rpc/, device/ and kernels/, each over the next."""
