"""Backbones, their weights and cached features, and CPU-optimized layers."""
