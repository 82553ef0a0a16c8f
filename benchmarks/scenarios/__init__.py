"""Synthetic inputs and load tests for `field` and `bench --streams`."""
