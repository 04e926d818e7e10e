"""Dividing the data into training, validation and test sets."""
