"""This folder takes one run from its config to its result: it prepares it, starts or resumes it, and sums it up."""
