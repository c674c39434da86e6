"""Metrics, label-free validation and the report."""
