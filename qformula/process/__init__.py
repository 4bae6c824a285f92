"""Processes with many decisions: from a log to a policy's value."""
