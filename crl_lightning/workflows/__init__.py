"""The Python API: one function a command."""
