"""Installed packages, published wheels, and the machine's GPUs."""
