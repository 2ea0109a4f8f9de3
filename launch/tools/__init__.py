"""The commands that work on an engine: bench, plan, verify, batch and status."""
