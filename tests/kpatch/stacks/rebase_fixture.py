"""`RebaseFixture` (two small releases of real files, and a patch directory) and sample edits."""

import difflib
import json
from functools import cache

from kpatch.environment.wheels import fetch_release
from tests.kpatch.helpers import run_cli
from tests.support import replace_file

OLD_RELEASE, NEW_RELEASE = "0.27.1", "0.28.0"
COUNTER_PATH, CACHE_PATH, EXCEPTIONS_PATH = (
    "vllm/utils/counter.py",
    "vllm/utils/cache.py",
    "vllm/exceptions.py",
)


get_release_directory = cache(fetch_release)


def read_release_file(path, release=OLD_RELEASE):
    return (get_release_directory(release) / path).read_text()


def replace_once(text, old, new):
    assert text.count(old) == 1, old
    return text.replace(old, new)


def make_git_diff(path, before, after, context=3):
    names = [f"a/{path}" if before else "/dev/null", f"b/{path}" if after else "/dev/null"]
    lines = difflib.unified_diff(before.splitlines(True), after.splitlines(True), *names, n=context)
    mode = "" if before and after else f"{'new' if after else 'deleted'} file mode 100644\n"
    return f"diff --git a/{path} b/{path}\n{mode}" + "".join(lines)


def write_file(root, path, text):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    replace_file(root / path, text)


# Edits of utils/counter.py. `apply_nearby_edit` changes a context line of `apply_fix`, and
# `apply_conflicting_edit` changes the same line as `apply_fix`.
def apply_fix(text):
    return replace_once(text, "self._value += num\n", "self._value += abs(num)\n")


def apply_nearby_edit(text):
    return replace_once(text, "def inc(self, num: int = 1)", "def inc(self, num: int = 2)")


def apply_conflicting_edit(text):
    return replace_once(text, "self._value += num\n", "self._value += int(num)\n")


def apply_distant_edit(text):
    return replace_once(text, "start: int = 0", "start: int = 1")


class RebaseFixture:
    """Two releases that start with the same files. `edit_upstream` changes the new release."""

    def __init__(self, directory):
        self.root = directory
        self.old, self.new, self.patches = directory / "old", directory / "new", directory / "fixes"
        self.patches.mkdir()
        for root, release in ((self.old, OLD_RELEASE), (self.new, NEW_RELEASE)):
            for path in ("vllm/__init__.py", COUNTER_PATH, CACHE_PATH, EXCEPTIONS_PATH):
                write_file(root, path, read_release_file(path))
            write_file(root, "vllm/_version.py", read_release_file("vllm/_version.py", release))
        self.counter_source = read_release_file(COUNTER_PATH)

    def edit_upstream(self, edit, path=COUNTER_PATH):
        write_file(self.new, path, edit((self.new / path).read_text()))

    def create_diff(self, name, edit, *, base_edit=str, path=COUNTER_PATH, header="", context=3):
        before = base_edit((self.old / path).read_text())
        return self.save_diff(name, header + make_git_diff(path, before, edit(before), context))

    def save_diff(self, name, text):
        path = self.patches / f"{name}.patch"
        replace_file(path, text)
        return path

    @property
    def command(self):
        return ["rebase", self.old, self.new, "--patches", self.patches, "--no-builtin"]

    def run_rebase(self, *arguments, expect=0):
        return self._parse_report(run_cli(*self.command, *arguments, "--json", expect=expect))

    def continue_rebase(self, *arguments, expect=0):
        command = ["rebase", "--continue", "--patches", self.patches, *arguments, "--json"]
        return self._parse_report(run_cli(*command, expect=expect))

    def get_reason(self, name):
        return next(patch["reason"] for patch in self.report["patches"] if patch["id"] == name)

    def get_conflict(self, name):
        (conflict,) = next(
            patch["conflicts"] for patch in self.report["patches"] if patch["id"] == name
        )
        return conflict

    def get_conflict_path(self, name, path=COUNTER_PATH):
        return self.patches / ".kpatch-rebase/conflicts" / name / path

    def read_diffs(self):
        return {
            path.name: path.read_bytes()
            for path in self.patches.iterdir()
            if path.suffix == ".patch"
        }

    def apply_and_read(self, path=COUNTER_PATH):
        """Run `apply` on the new release, read the file at `path`, and revert."""
        options = ["--path", self.new, "--patches", self.patches, "--no-builtin"]
        run_cli("apply", *options, "--allow-partial")
        text = (self.new / path).read_bytes().decode() if (self.new / path).exists() else None
        run_cli("revert", "--path", self.new)
        return text

    def _parse_report(self, result):
        self.report = json.loads(result.stdout)
        return {patch["id"]: patch["status"] for patch in self.report["patches"]}
