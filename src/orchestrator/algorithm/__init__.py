"""This package holds the orchestrator's part of an algorithm: annotations, advantages and the teacher."""
