"""After any sequence of operations, an install equals a fresh apply and reverts completely."""

import os
import random
import shutil

import pytest

from kpatch.paths import compute_sha256
from tests.kpatch.helpers import (
    ADDED_PATH,
    DELETED_PATH,
    EDITED_PATH,
    MOVED_PATH,
    OTHER_PACKAGE_PATH,
    add_transformers,
    copy_minimal_release,
    make_append_module,
    make_diff,
    make_prepend_diff,
    read_stock_file,
    run_cli,
    run_cli_json,
    snapshot_directory,
    uninstall_distribution,
    write_patches,
)
from tests.support import replace_file

RELEASES = ("0.19.1", "0.20.2")
PACKAGES = ("vllm", "transformers")
STEPS = 30


def make_append_patch(name, path):
    """Return a patch that appends a data file, so that its output can change without its module."""
    return (
        f"from pathlib import Path\ndef edit(tree):\n"
        f"    line = Path(__file__).with_name('_{name}.txt').read_bytes()\n"
        f"    tree.write({path!r}, tree.read_bytes({path!r}) + line)\n"
    )


def build_patch_files(patch_id, revision):
    line = f"{patch_id.upper()} = {revision}\n"
    hashes = [compute_sha256(read_stock_file(MOVED_PATH, release).encode()) for release in RELEASES]
    return {
        "top": {"top.patch": make_prepend_diff(EDITED_PATH, f"# top {revision}")},
        "new": {"new.patch": make_diff(ADDED_PATH, "", line)},
        "end": {"end.py": make_append_patch("end", EDITED_PATH), "_end.txt": line},
        "swap": {
            "swap.toml": (
                f'[[replace]]\npath = "vllm/{MOVED_PATH}"\nwith = "_swap"\nsha256 = {hashes}\n'
            ),
            "_swap": line,
        },
        "drop": {"drop.py": f"def edit(tree):\n    tree.delete({DELETED_PATH!r})\n"},
        "tail": {"tail.py": make_append_patch("tail", EDITED_PATH), "_tail.txt": line},
        "span": {
            "span.py": make_append_module({f"vllm/{EDITED_PATH}": line, OTHER_PACKAGE_PATH: line})
        },
        "away": {
            "away.py": make_append_module({OTHER_PACKAGE_PATH: line, "transformers/mine.py": line})
        },
        "more": {"more.py": make_append_patch("more", MOVED_PATH), "_more.txt": line},
    }[patch_id]


PATCH_DIRECTORIES = {**dict.fromkeys(["top", "new", "end", "swap", "away"], "a"), "drop": "b"}
PATCH_DIRECTORIES |= {"tail": "b", "more": "b", "span": "b"}


class OperationSequence:
    """Runs random operations on an install, and mirrors reinstalls on an unpatched copy."""

    def __init__(self, directory, seed, has_record):
        self.directory, self.random, self.has_record = directory, random.Random(seed), has_record
        self.root, self.unpatched = directory / "root", directory / "unpatched"
        self.revisions = dict.fromkeys(PATCH_DIRECTORIES, 0)
        self.written = {}
        """Maps each applied patch to the revision that was last written."""
        self.order = ["a", "b"]
        for package in PACKAGES:
            self.install_package(package, RELEASES[0])
        self.save_patches(directory, self.revisions)

    def save_patches(self, directory, revisions):
        for patch_id, revision in revisions.items():
            write_patches(
                directory / PATCH_DIRECTORIES[patch_id], build_patch_files(patch_id, revision)
            )

    def install_package(self, package, release):
        for root in (self.root, self.unpatched):
            copy_minimal_release(root, release) if package == "vllm" else add_transformers(root)
            for metadata in () if self.has_record else root.glob("*.dist-info"):
                shutil.rmtree(metadata)

    def reinstall_package(self):
        self.install_package(self.random.choice(PACKAGES), self.random.choice(RELEASES))

    def upgrade_package(self):
        """Uninstall and install a package. pip removes its record, and with it the patches that
        only that record lists.
        """
        package = self.random.choice(PACKAGES)
        if self.has_record and len(list(self.root.glob(f"{package}-*.dist-info"))) == 1:
            for root in (self.root, self.unpatched):
                uninstall_distribution(root, package)
            self.install_package(package, self.random.choice(RELEASES))
            if not (self.root / "vllm/_kpatch").exists():
                is_known = (self.root / "transformers/_kpatch").exists()
                remaining_ids = ("span", "away") if is_known else ()
                self.written = {
                    patch_id: self.written[patch_id]
                    for patch_id in self.written
                    if patch_id in remaining_ids
                }

    def change_version(self):
        """Change the version, as `git pull` and a rebuild do in an editable install."""
        text = f"__version__ = '0.19.{self.random.randrange(2, 99)}'\n"
        for root in () if self.has_record else (self.root, self.unpatched):
            replace_file(root / "vllm/_version.py", text)

    def change_patch(self):
        # Prefer the patches whose main file is unchanged, because their changes are hardest to
        # detect.
        self.revisions[self.random.choice([*self.revisions, *["end", "swap"] * 4])] += 1
        self.save_patches(self.directory, self.revisions)

    def apply_selection(self):
        directories = self.random.choice([["a", "b"], ["a", "b"], ["b", "a"], ["a"], ["a"], ["b"]])
        available_ids = [
            patch_id for patch_id in PATCH_DIRECTORIES if PATCH_DIRECTORIES[patch_id] in directories
        ]
        self.random.shuffle(available_ids)
        split_index = self.random.randrange(1, len(available_ids) + 1)
        only, skip = (
            available_ids[:split_index],
            available_ids[split_index : split_index + self.random.randrange(2)],
        )
        selection = [
            *(f"--only={patch_id}" for patch_id in only),
            *(f"--skip={patch_id}" for patch_id in skip),
        ]
        self.run_and_check("apply", directories, selection, {*self.written, *only} - {*skip})

    def revert_one_patch(self):
        if self.written:
            patch_id = self.random.choice(sorted(self.written))
            self.run_and_check(
                "revert", self.order, [f"--only={patch_id}"], {*self.written} - {patch_id}
            )

    def revert_all(self):
        run_cli("revert", "--path", self.root)
        self.written = {}
        assert self.snapshot_packages(self.root) == self.snapshot_packages(self.unpatched)
        assert not list(self.root.glob("*/_kpatch"))

    def run_and_check(self, command, directories, selection, expected):
        options = [
            "--path",
            self.root,
            *(f"--patches={self.directory / name}" for name in directories),
        ]
        before = snapshot_directory(self.root)
        completed_process = run_cli(command, *options, *selection, expect=None)
        if completed_process.exit_code:
            expected_errors = ("pass its directory", "swap conflicts with more", "was reinstalled")
            assert any(message in completed_process.stderr for message in expected_errors), (
                completed_process.stderr
            )
            assert snapshot_directory(self.root) == before
            return
        self.order = directories if len(directories) == 2 else self.order
        self.written = {
            patch_id: self.revisions[patch_id]
            if PATCH_DIRECTORIES[patch_id] in directories
            else self.written[patch_id]
            for patch_id in expected
        }
        assert self.snapshot_packages(self.root) == self.snapshot_packages(
            self.build_fresh_install()
        )
        if expected:
            report = run_cli_json(
                "status", *options, *(f"--only={patch_id}" for patch_id in expected)
            )
            assert {patch["status"] for patch in report["patches"]} == {"applied"}

    def build_fresh_install(self):
        fresh = self.directory / "fresh"
        shutil.rmtree(fresh, ignore_errors=True)
        shutil.copytree(self.unpatched, fresh)
        self.save_patches(fresh, self.written)
        directories = [
            f"--patches={fresh / name}" for name in self.order if (fresh / name).is_dir()
        ]
        if self.written:
            run_cli(
                "apply",
                "--path",
                fresh,
                *directories,
                *(f"--only={patch_id}" for patch_id in self.written),
            )
        return fresh

    def snapshot_packages(self, root):
        files = snapshot_directory(root).items()
        return {
            path: state
            for path, state in files
            if path.startswith(("vllm/", "transformers/")) and "record.json" not in path
        }


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("seed", range(int(os.environ.get("KPATCH_TEST_SEEDS", 4))))
def test_random_operations_match_fresh_apply(tmp_path, monkeypatch, seed, has_record):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    history = OperationSequence(tmp_path, seed, has_record)
    steps = [
        *[history.apply_selection] * 6,
        *[history.change_patch] * 4,
        history.revert_one_patch,
        history.revert_all,
    ]
    steps += [history.reinstall_package, history.upgrade_package, history.change_version]
    for step in history.random.choices(steps, k=STEPS):
        print(step.__name__)
        step()
    history.revert_all()
