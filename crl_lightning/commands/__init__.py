"""One file a command. Each reads from top to bottom as the steps of that command."""
