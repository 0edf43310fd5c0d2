"""The .tflite format: its schema, reader, writer and importer."""
