"""The process that runs one verifiers environment. It sees text; the orchestrator does the sampling."""
