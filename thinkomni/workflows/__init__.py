"""Workflows that combine training, export and the runtime."""
