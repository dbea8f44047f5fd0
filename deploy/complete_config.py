"""Create the kpatch.toml and vllm-patches/ that the image build copies, if they are missing.

Usage: complete_config.py CHECKOUT

If vllm-patches/ exists and the config has no `patches` key, the directory is added to the config,
so that the build does not silently ignore the patches in it.
"""

import re
import sys
from pathlib import Path


def main(checkout: str) -> None:
    config_path, patch_directory = Path(checkout, "kpatch.toml"), Path(checkout, "vllm-patches")
    config_path.touch()
    text = config_path.read_bytes()
    if patch_directory.is_dir() and not re.search(rb"(?m)^[^#\n]*\bpatches['\"]?\s*=", text):
        config_path.write_bytes(text + b'\npatches = ["vllm-patches"]\n')
    patch_directory.mkdir(exist_ok=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
