"""Encoders of text. Their libraries are imported only when one is built."""
