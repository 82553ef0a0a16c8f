"""Generating, filtering and reviewing rationales."""
