"""A run on disk: its state, its migrations, its lock and its recovery."""
