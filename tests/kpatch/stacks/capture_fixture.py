"""`CaptureFixture`: a small install of real files with a valid RECORD, and a patch directory."""

import base64
import hashlib
import json
import shutil

from tests.kpatch.helpers import get_patch_states, run_cli, snapshot_directory
from tests.kpatch.stacks.rebase_fixture import (
    CACHE_PATH,
    COUNTER_PATH,
    EXCEPTIONS_PATH,
    OLD_RELEASE,
    make_git_diff,
    read_release_file,
    write_file,
)


def install_distribution(site, distribution, version, files):
    rows = []
    for path, text in files.items():
        write_file(site, path, text)
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=")
        rows.append(f"{path},sha256={digest.decode()},{len(text.encode())}\n")
    info = f"{distribution}-{version}.dist-info"
    write_file(site, f"{info}/METADATA", f"Name: {distribution}\nVersion: {version}\n")
    write_file(site, f"{info}/RECORD", "".join(rows) + f"{info}/RECORD,,\n")


class CaptureFixture:
    def __init__(self, directory):
        self.root, self.site, self.patches = directory, directory / "site", directory / "fixes"
        paths = ("vllm/__init__.py", "vllm/_version.py", COUNTER_PATH, CACHE_PATH, EXCEPTIONS_PATH)
        install_distribution(
            self.site, "vllm", OLD_RELEASE, {path: read_release_file(path) for path in paths}
        )
        self.counter_source = read_release_file(COUNTER_PATH)
        install_distribution(
            self.site, "acme_kit", "1.0", {"acme/__init__.py": "", "acme/x.py": self.counter_source}
        )
        self.clean_site = shutil.copytree(self.site, directory / "clean")
        self.stock_snapshot = snapshot_directory(self.site)
        self.options = ["--path", self.site, "--patches", self.patches, "--no-builtin"]

    def apply_diff(self, name, edit, base_edit=str):
        before = base_edit(self.counter_source)
        write_file(self.patches, f"{name}.patch", make_git_diff(COUNTER_PATH, before, edit(before)))
        run_cli("apply", *self.options)

    def read_file(self, path=COUNTER_PATH):
        return (self.site / path).read_bytes().decode()

    def edit_file(self, edit, path=COUNTER_PATH):
        write_file(self.site, path, edit(self.read_file(path)))

    def run_capture(self, name, *arguments):
        return json.loads(run_cli("capture", name, *self.options, *arguments, "--json").stdout)

    def run_failing_capture(self, name, *arguments, expect):
        """Run a failing `capture`, assert that no file changed, and return its stderr."""
        before = snapshot_directory(self.root)
        result = run_cli("capture", name, *self.options, *arguments, expect=expect)
        assert snapshot_directory(self.root) == before
        return " ".join(result.stderr.split())

    def read_diff(self, name):
        return (self.patches / f"{name}.patch").read_text()

    def get_changed_lines(self, name):
        lines = self.read_diff(name).splitlines()
        return [
            line
            for line in lines
            if line.startswith(("+", "-")) and not line.startswith(("+++", "---"))
        ]

    def assert_round_trip(self):
        """Assert that all patches are applied, and that `revert` and `apply` both round-trip."""
        assert set(get_patch_states(*self.options).values()) == {"applied"}
        captured = self._take_source_snapshot()
        run_cli("revert", "--path", self.site)
        assert snapshot_directory(self.site) == self.stock_snapshot
        run_cli("apply", *self.options)
        assert self._take_source_snapshot() == captured

    def _take_source_snapshot(self):
        files = snapshot_directory(self.site).items()
        return {
            path: entry for path, entry in files if not path.endswith(("record.json", "RECORD"))
        }
