"""The contenders. Each runs in its own process, and a peer in a virtual environment without middlegan."""
