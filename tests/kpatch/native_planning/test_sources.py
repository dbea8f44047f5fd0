"""Tests for getting vLLM's native sources from the index, an sdist file or a checkout."""

import io
import shutil
import tarfile

import pytest

from tests.kpatch.diffs.helpers import run_git
from tests.kpatch.helpers import snapshot_directory
from tests.kpatch.native_planning.fixture import (
    NATIVE_DIFF,
    NEXT_VERSION,
    SCALE_PATH,
    SOURCE_FILES,
    VERSION,
    build_sdist,
)


@pytest.fixture(autouse=True)
def saved_diff(indexed):
    indexed.save_diff("fix", NATIVE_DIFF)


def get_error(fixture, source):
    return fixture.run_command("status", "--vllm-source", source, expect=2).stderr


def test_downloads_only_sources_once(indexed):
    indexed.site = indexed.create_install("rocm", f"{VERSION}+rocm700")
    for _ in range(2):
        assert indexed.get_states() == {"fix": "pending"}
    assert indexed.requested_paths == ["/vllm/", f"/vllm/vllm-{VERSION}.tar.gz"]
    cached_names = {path.name for path in (indexed.root / "cache/sources" / VERSION).iterdir()}
    assert cached_names == {".digest", "PKG-INFO", "CMakeLists.txt", "cmake", "csrc"}


def test_rejects_wrong_hash(indexed):
    indexed.publish_sdist(VERSION).write_bytes(build_sdist(VERSION, {**SOURCE_FILES, "x": ""}))
    stderr_text = indexed.run_command("status", expect=2).stderr
    assert "DO NOT MATCH THE HASHES" in stderr_text
    assert not (indexed.root / "cache/sources" / VERSION).exists()


def test_missing_sdist_names_next_step(indexed):
    indexed.site = indexed.create_install("next", NEXT_VERSION)
    stderr_text = indexed.run_command("status", expect=2).stderr
    assert f"fix: Cannot download the sdist of vLLM {NEXT_VERSION}" in stderr_text
    assert "--vllm-source" in stderr_text


def test_replaces_corrupt_cache(native):
    native.run_command("status")
    (native.root / "cache/sources" / VERSION / SCALE_PATH).write_text("changed\n")
    assert native.get_states() == {"fix": "pending"}
    assert len(native.requested_paths) == 2


def test_reads_sdist_from_config(native):
    shutil.copy(native.publish_sdist(VERSION), native.root / "vllm.tar.gz")
    (native.root / "kpatch.toml").write_text('vllm-source = "vllm.tar.gz"\n')
    native.apply_patches("--config", native.root / "kpatch.toml")
    assert (len(native.builds), native.requested_paths) == (1, [])


def test_rejects_sdist_of_other_version(native):
    stderr_text = get_error(native, native.publish_sdist(NEXT_VERSION))
    assert f"has the sources of vLLM {NEXT_VERSION}, not of {VERSION}" in stderr_text


def test_rejects_unusable_paths(native):
    sdist = native.publish_sdist(VERSION)
    assert "There is no checkout or sdist" in get_error(native, native.root / "missing")
    assert "its version is unknown" in get_error(native, native.site)
    for data in (b"", b"text", sdist.read_bytes()[:300], sdist.read_bytes()[:-8] + bytes(8)):
        sdist.write_bytes(data)
        assert "is not a readable sdist" in get_error(native, sdist)
    sdist.write_bytes(build_sdist(VERSION, {}))
    assert "has no csrc/" in get_error(native, sdist)


@pytest.mark.parametrize(
    ("name", "member_type"),
    [("csrc/../../outside", tarfile.REGTYPE), ("csrc/link", tarfile.SYMTYPE)],
)
def test_rejects_unsafe_member(native, name, member_type):
    member = tarfile.TarInfo(f"vllm/{name}")
    member.type, member.linkname = member_type, str(native.root)
    with tarfile.open(native.root / "bad.tar", "w") as archive:
        archive.addfile(member, io.BytesIO())
    assert "not a regular file inside" in get_error(native, native.root / "bad.tar")
    assert not list(native.root.rglob("outside"))


def test_builds_from_tagged_checkout_without_writing(native):
    checkout, _ = native.create_checkout(tag=f"v{VERSION}")
    (checkout / SCALE_PATH).touch()  # A plain `git status` would now rewrite the index.
    (checkout / "notes.txt").write_text("not a source\n")
    before = snapshot_directory(checkout)
    native.apply_patches("--vllm-source", checkout)
    assert (len(native.builds), native.requested_paths) == (1, [])
    assert snapshot_directory(checkout) == before


def test_release_accepts_its_declared_commit(native):
    checkout, commit = native.create_checkout()
    assert f"which is not vLLM {VERSION}" in get_error(native, checkout)
    with open(native.site / "vllm/_version.py", "a") as file:
        file.write(f"__commit_id__ = commit_id = 'g{commit[:9]}'\n")
    assert native.get_states("--vllm-source", checkout) == {"fix": "pending"}


@pytest.mark.parametrize("suffix", ["", ".d20260101", ".rocm700"])
def test_nightly_needs_its_commit(native, suffix):
    checkout, commit = native.create_checkout(tag=f"v{VERSION}")
    native.site = native.create_install("nightly", f"{VERSION}.dev5+g{commit[:9]}{suffix}")
    assert f"checkout of the commit {commit[:9]}" in native.run_command("status", expect=2).stderr
    assert "not of" in get_error(native, native.publish_sdist(VERSION))
    assert native.get_states("--vllm-source", checkout) == {"fix": "pending"}
    run_git(checkout, "commit", "--allow-empty", "-m", "Later")
    assert "which is not vLLM" in get_error(native, checkout)
    assert native.requested_paths == []


@pytest.mark.parametrize("path", [SCALE_PATH, "csrc/new.h", "CMakeLists.txt"])
def test_rejects_uncommitted_sources(native, path):
    checkout, _ = native.create_checkout(tag=f"v{VERSION}")
    (checkout / path).write_text("changed\n")
    assert f"uncommitted changes to {path}" in get_error(native, checkout)
