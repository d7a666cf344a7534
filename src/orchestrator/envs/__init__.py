"""The orchestrator's side of the environments: their worker processes, and the rewards that they give."""
