"""A run over several machines: by hand, under Slurm, or under Kubernetes."""
