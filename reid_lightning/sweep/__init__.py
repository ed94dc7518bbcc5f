"""Runs W&B sweep files on this machine, or on several that share a folder."""
