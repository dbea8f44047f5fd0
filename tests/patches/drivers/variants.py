"""Run one function on several variants of a vLLM module, and import vLLM only once."""

import importlib.util
import json
import sys
from pathlib import Path


def load_module(directory, path):
    """Import the file `path` from `directory`, replacing the vLLM module with the same path."""
    name = "vllm." + path.removesuffix(".py").replace("/", ".")
    spec = importlib.util.spec_from_file_location(name, directory / path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def print_results(run_variant):
    """Print `{directory name: run_variant(directory)}` for each directory on the command line."""
    print(
        json.dumps(
            {Path(directory).name: run_variant(Path(directory)) for directory in sys.argv[1:]}
        )
    )
