"""The worker processes that read data, and their progress."""
