"""Download a draft model during the image build.

Usage: fetch_draft.py REPOSITORY REVISION MODELS_DIRECTORY
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

TOKEN_PATH = Path("/run/secrets/hf_token")
# vLLM reads the weights in the first of these formats that the directory contains. Repositories
# often have copies in other formats, which would only enlarge the image.
WEIGHT_PATTERNS = ["*.safetensors", "*.bin", "*.pt"]
# If a DFlash draft has this file and it is missing, vLLM silently uses a different embedding.
MASK_EMBEDDING = "mask_embedding.pt"
TRAINING_STATE = ["training_args.bin", "optimizer.*", "scheduler.pt", "scaler.pt"]
FILE_PATTERNS = [
    MASK_EMBEDDING,
    "*.json",
    "*.py",
    "*.txt",
    "*.model",
    "*.jinja",
    "*.md",
    "LICENSE*",
]


def download_model(repository: str, revision: str, output_directory: Path) -> None:
    """Download the files that vLLM reads from `repository` to `output_directory`."""
    token = TOKEN_PATH.read_text().strip() if TOKEN_PATH.exists() else ""
    # The caches and logs of huggingface_hub must not stay in the image layer. The library reads
    # HF_HOME when it is imported.
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["HF_HOME"] = cache_directory
        from huggingface_hub import snapshot_download

        for weight_pattern in WEIGHT_PATTERNS:
            snapshot_download(
                repository,
                revision=revision,
                local_dir=output_directory,
                allow_patterns=[weight_pattern, *FILE_PATTERNS],
                ignore_patterns=TRAINING_STATE,
                token=token or False,
            )
            if has_weights(output_directory, weight_pattern):
                break
        else:
            raise ValueError(f"the repository has no weights ({', '.join(WEIGHT_PATTERNS)})")
    shutil.rmtree(output_directory / ".cache", ignore_errors=True)
    if not (output_directory / "config.json").is_file():
        raise ValueError("the repository has no config.json")


def has_weights(directory: Path, pattern: str) -> bool:
    """Return whether vLLM finds weights that match `pattern` in `directory`."""
    # vLLM reads a subdirectory only if the safetensors index lists files in it.
    has_index = (directory / "model.safetensors.index.json").is_file()
    paths = directory.rglob(pattern) if has_index else directory.glob(pattern)
    return any(path.name != MASK_EMBEDDING for path in paths)


def main(repository: str, revision: str, models_directory: str) -> None:
    if repository in ("", "none"):
        return
    try:
        download_model(repository, revision, Path(models_directory, repository.rpartition("/")[2]))
    except Exception as error:
        sys.exit(
            f"error: cannot fetch the draft model {repository!r} at {revision!r}: {error}\n"
            "Check DRAFT_MODEL. A gated model needs the build secret hf_token. "
            "DRAFT_MODEL=none builds without a draft."
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
