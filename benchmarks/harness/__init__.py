"""The implementation of the `bench` command."""
