"""Turning stored images into pixels, and caching the results."""
