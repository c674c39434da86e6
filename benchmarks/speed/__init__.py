"""Benchmarks of middlegan against its peers, on the same cores. docs/speed.md gives the method."""
