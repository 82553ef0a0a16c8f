"""Benchmarks of latency, memory and accuracy, with the 16-bit model as the baseline."""
