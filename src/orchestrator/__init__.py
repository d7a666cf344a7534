"""The orchestrator turns examples into batches: it runs rollouts, assigns advantages, and bounds staleness."""
