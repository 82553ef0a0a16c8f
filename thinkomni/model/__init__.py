"""The PyTorch network and the float back end."""
