"""Print the image's fingerprint, or fail if a required patch is inapplicable to the base image.

Usage: fingerprint.py STATUS_JSON, where the file contains the output of `kpatch status --json`.

`kpatch apply --require` cannot do this check, because the option would override a kpatch.toml that
skips one of these patches.
"""

import json
import sys
from pathlib import Path

REQUIRED_PATCHES = (
    *("aiter-causal", "cache-kernels", "server-info", "length-flush", "kimi-parsers"),
    *("kimi-history-ids", "kimi-requests", "kimi-strict-tools", "kimi-tokenizer"),
)


def main(status_path: str) -> None:
    status = json.loads(Path(status_path).read_bytes())
    errors = [
        f"error: {patch['id']} cannot be applied to this base image: {patch['reason']}"
        for patch in status["patches"]
        if patch["id"] in REQUIRED_PATCHES and patch["status"] == "inapplicable"
        # In this case a dependency was skipped on purpose, or is itself reported in this list.
        if not patch["reason"].startswith("requires ")
    ]
    if errors:
        sys.exit(
            "\n".join(
                [*errors, "Choose another BASE_IMAGE, or add the patch to `skip` in kpatch.toml."]
            )
        )
    print(status["fingerprint"])


if __name__ == "__main__":
    main(*sys.argv[1:])
