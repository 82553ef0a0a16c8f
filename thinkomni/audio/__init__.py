"""Audio decoding, file discovery and signal analysis."""
