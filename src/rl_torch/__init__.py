"""This package holds the code that the trainer and the embedded engine share, and that needs torch."""
