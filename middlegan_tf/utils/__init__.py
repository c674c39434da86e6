"""Files, progress and process-wide state."""
