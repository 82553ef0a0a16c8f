"""The checkpoint and bundle formats."""
