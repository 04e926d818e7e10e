"""Documents, their tokens, and batches of them."""
