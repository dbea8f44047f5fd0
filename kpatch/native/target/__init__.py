"""Code that runs in the interpreter of vLLM, and not in kpatch."""
