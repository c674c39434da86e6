"""`adapt`, its stages, the run directory and tuning."""
