"""Splitting recordings and streams into windows, and screening them."""
