"""Reading a source into an index of its usable images or documents."""
