"""The Open Inference (KServe v2) protocol, which Triton's clients speak."""
