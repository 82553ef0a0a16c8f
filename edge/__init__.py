"""The runtime: screens recordings with a bundle."""
