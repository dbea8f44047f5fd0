"""Helpers for the engine's tests: an in-process CLI runner, and small patches for vLLM 0.19.1."""

import base64
import csv
import difflib
import functools
import hashlib
import json
import os
import pty
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

from click.testing import CliRunner

from kpatch.cli.main import main
from kpatch.environment.wheels import fetch_release
from tests.support import ENVIRONMENTS, get_vllm_python, replace_file

RELEASE = "0.19.1"
# Small files that no built-in patch touches, so that these tests take milliseconds.
EDITED_PATH, DELETED_PATH, MOVED_PATH = "exceptions.py", "scripts.py", "utils/counter.py"
ADDED_PATH = "extras/deep/tweak.py"
OTHER_PACKAGE_PATH = "transformers/utils/versions.py"
KPATCH_COMMAND = [sys.executable, "-m", "kpatch"]


def run_cli(*arguments, expect=0):
    """Run kpatch in this process, and assert that it exits with `expect` unless that is None."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert expect is None or result.exit_code == expect, result.output
    return result


def run_in_terminal(*arguments, expect=None, **variables):
    """Run kpatch on a pseudo-terminal of 80 columns, and return its output.

    `variables` override the environment. The value None removes a variable.
    """
    controller, terminal = pty.openpty()
    streams = {"stdout": terminal, "stderr": terminal}
    variables = {**os.environ, "NO_COLOR": "1", "COLUMNS": "80", "KPATCH_PAGER": "", **variables}
    environment = {name: value for name, value in variables.items() if value is not None}
    process = subprocess.Popen([*KPATCH_COMMAND, *arguments], env=environment, **streams)
    os.close(terminal)
    output = b""
    with suppress(OSError):
        while chunk := os.read(controller, 4096):
            output += chunk
    os.close(controller)
    assert process.wait() == expect or expect is None, output
    return output.decode().replace("\r\n", "\n")


def run_cli_json(*arguments, expect=0):
    return json.loads(run_cli(*arguments, "--json", expect=expect).stdout)


def get_patch_states(*arguments, expect=0):
    patches = run_cli_json("status", *arguments, expect=expect)["patches"]
    return {patch["id"]: patch["status"] for patch in patches}


@functools.cache
def read_stock_file(path, release=RELEASE):
    return (fetch_release(release) / "vllm" / path).read_text()


def make_diff(path, old, new, context=3):
    names = [
        f"{side}/vllm/{path}" if text else "/dev/null"
        for side, text in zip("ab", (old, new), strict=True)
    ]
    return "".join(
        difflib.unified_diff(old.splitlines(True), new.splitlines(True), *names, n=context)
    )


def make_append_diff(path, line):
    return make_diff(path, read_stock_file(path), f"{read_stock_file(path)}{line}\n")


def make_prepend_diff(path, line):
    return make_diff(path, read_stock_file(path), f"{line}\n{read_stock_file(path)}")


def make_mixed_diff():
    """Return one diff that edits, adds, deletes and renames files."""
    return (
        make_append_diff(EDITED_PATH, "TWEAKED = True")
        + make_diff(ADDED_PATH, "", "ADDED = True\n")
        + make_diff(DELETED_PATH, read_stock_file(DELETED_PATH), "")
        + f"diff --git a/vllm/{MOVED_PATH} b/vllm/utils/moved.py\nsimilarity index 100%\n"
        + f"rename from vllm/{MOVED_PATH}\nrename to vllm/utils/moved.py\n"
    )


def write_patches(directory, files):
    """Write `files` into `directory`, and return the options that select only those patches."""
    directory.mkdir(parents=True, exist_ok=True)
    options = ["--patches", directory]
    for name, text in files.items():
        replace_file(directory / name, textwrap.dedent(text) if name.endswith(".py") else text)
        options += ["--only", Path(name).stem]
    return options


def snapshot_directory(root):
    """Return every directory, and every file's hash and mode, except for bytecode."""
    snapshot = {}
    for parent, subdirectories, names in os.walk(root):
        subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
        snapshot[os.path.relpath(parent, root)] = None
        for name in names:
            path = Path(parent, name)
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            snapshot[os.path.relpath(path, root)] = (digest, path.stat().st_mode)
    return snapshot


def assert_record_matches_files(root, package="vllm"):
    """Assert that RECORD has the hash of every file of `package`, and no stale kpatch row."""
    (record_path,) = root.glob(f"{package}-*.dist-info/RECORD")
    rows = list(csv.reader(record_path.read_text().splitlines()))
    hashes = {path: (digest, size) for path, digest, size in rows}
    assert len(hashes) == len(rows)
    for path in (root / package).rglob("*"):
        if path.is_file() and path.suffix != ".pyc":
            data = path.read_bytes()
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
            assert hashes[str(path.relative_to(root))] == (f"sha256={digest}", str(len(data)))
    assert all((root / path).is_file() for path in hashes if "_kpatch" in path)


_fetch_release_cached = functools.cache(fetch_release)


def copy_minimal_release(directory, release=RELEASE):
    """Copy a release's metadata and a few files, for tests that run many commands."""
    source = _fetch_release_cached(release)
    (manifest,) = source.glob("*.dist-info/RECORD")
    names = [
        "__init__.py",
        "_version.py",
        "utils/__init__.py",
        EDITED_PATH,
        DELETED_PATH,
        MOVED_PATH,
    ]
    for path in [manifest, *(source / "vllm" / name for name in names)]:
        copy = directory / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        replace_file(copy, path.read_bytes())
    return directory


@functools.cache
def get_real_site_packages():
    """Return the site-packages of a real environment, which tests must not modify."""
    return next(get_vllm_python(ENVIRONMENTS[-1]).parents[1].glob("lib/python3*/site-packages"))


def add_transformers(directory):
    """Copy the metadata and a few files of transformers, overwriting as a Docker COPY does."""
    (record,) = get_real_site_packages().glob("transformers-*.dist-info/RECORD")
    names = ["transformers/__init__.py", "transformers/utils/__init__.py", OTHER_PACKAGE_PATH]
    for path in [record, *(get_real_site_packages() / name for name in names)]:
        copy = directory / path.relative_to(get_real_site_packages())
        copy.parent.mkdir(parents=True, exist_ok=True)
        replace_file(copy, path.read_bytes())
    return directory


def uninstall_distribution(root, distribution):
    """Delete the files in RECORD and then the empty directories, as `pip uninstall` does."""
    (record,) = root.glob(f"{distribution}-*.dist-info/RECORD")
    for row in record.read_text().splitlines():
        if not row.startswith(("..", '"')):
            (root / row.split(",")[0]).unlink(missing_ok=True)
    for parent, _, _ in os.walk(root, topdown=False):
        if not os.listdir(parent):
            os.rmdir(parent)


def make_append_module(lines):
    """Return a patch module that appends a line to each file in `lines`, or creates the file."""
    return f"""
        def edit(tree):
            for full_path, line in {lines!r}.items():
                name, _, path = full_path.partition("/")
                package = tree.package(name)
                old = package.read_bytes(path) if package.exists(path) else b""
                package.write(path, old + line.encode() + b"\\n")
    """
