"""Speed comparisons, and the check for a CUDA machine. Not installed with the package."""
