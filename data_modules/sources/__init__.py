"""Readers that turn a download into `Frame`s."""
