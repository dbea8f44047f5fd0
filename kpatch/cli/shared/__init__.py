"""Code that the commands share: options, the config file, and output formatting."""
