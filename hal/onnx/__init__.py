"""The .onnx format: its reader and importer."""
