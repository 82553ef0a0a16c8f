"""Model-independent utilities."""
