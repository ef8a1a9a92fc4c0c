"""Argument parsing and printing only. Nothing here imports torch until a command needs a model."""
