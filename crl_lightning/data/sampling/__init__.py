"""Choosing the examples of each batch, and making their views."""
