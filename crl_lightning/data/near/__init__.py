"""Near copies: resized, recompressed or slightly shifted images, and nearly identical documents.

Each input gets a short signature, which a run stores. A search among signatures proposes pairs,
and pairs of images are then confirmed on their pixels.
"""
