"""The Open Inference protocol. Its messages have a descriptor pool of their own: see inference.proto."""
