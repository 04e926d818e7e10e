"""The settings of the commands: their dataclasses, their parsing and their defaults."""
