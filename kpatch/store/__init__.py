"""The record of an install, and the transactional writer that modifies installs."""
