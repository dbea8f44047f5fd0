"""The built-in patches, which are installed as the package `kpatch.patches`."""
