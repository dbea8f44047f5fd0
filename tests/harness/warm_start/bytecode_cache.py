"""Share bytecode between the forked processes, with the source's content as the key.

Each test has its own copy of vLLM, so `__pycache__` cannot prevent every test from compiling the
same patched files again.
"""

import _imp
import hashlib
import marshal
import os
from importlib.machinery import SourceFileLoader


def install_bytecode_cache(directory):
    """Make imports in this process and in its forks store their bytecode in `directory`."""
    compile_source = SourceFileLoader.source_to_code

    def get_cached_code(loader, data, path, **options):
        if options or not isinstance(data, bytes):
            return compile_source(loader, data, path, **options)
        entry = directory / hashlib.sha256(data).hexdigest()
        if entry.exists():
            code = marshal.loads(entry.read_bytes())
            _imp._fix_co_filename(code, os.fspath(path))  # As importlib does for a moved .pyc.
            return code
        code = compile_source(loader, data, path)
        staged_entry = entry.with_suffix(f".{os.urandom(8).hex()}")
        staged_entry.write_bytes(marshal.dumps(code))
        staged_entry.replace(entry)
        return code

    directory.mkdir()
    SourceFileLoader.source_to_code = get_cached_code
