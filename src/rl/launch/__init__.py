"""Takes one run from its config to its result: it prepares, starts or resumes it, and reports its end."""
