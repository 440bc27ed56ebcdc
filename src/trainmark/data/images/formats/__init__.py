"""The formats in which many images share a file. Each has one module."""
