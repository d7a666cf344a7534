"""The services as processes: their command lines, and how they are started and ended."""
