"""A script that runs in the target's interpreter, without importing torch.

`locate NAME...` prints the directories of packages as JSON. `hipify FILE` translates a CUDA file to
HIP and prints it.
"""

import contextlib
import importlib
import importlib.util
import io
import json
import sys
from pathlib import Path


def find_package_directory(name: str) -> str | None:
    spec = importlib.util.find_spec(name)
    return next(iter(spec.submodule_search_locations or ()), None) if spec else None


def hipify_file(file: Path) -> str:
    # Load only torch.utils.hipify. It does not depend on torch, whose import takes seconds.
    package = Path(find_package_directory("torch") or "", "utils", "hipify")
    spec = importlib.util.spec_from_file_location("hipify", package / "__init__.py")
    assert spec and spec.loader
    sys.modules["hipify"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["hipify"])
    with contextlib.redirect_stdout(io.StringIO()):
        results = importlib.import_module("hipify.hipify_python").hipify(
            project_directory=str(file.parent),
            output_directory=str(file.parent),
            extra_files=[str(file)],
            hipify_extra_files_only=True,
            is_pytorch_extension=True,
            show_progress=False,
        )
    return Path(results[str(file)].hipified_path).read_text()


if __name__ == "__main__":
    if sys.argv[1] == "locate":
        print(json.dumps({name: find_package_directory(name) for name in sys.argv[2:]}))
    else:
        print(hipify_file(Path(sys.argv[2]).resolve()), end="")
