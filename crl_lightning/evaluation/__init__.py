"""Scores of an encoder, all computed from one pass of features."""
