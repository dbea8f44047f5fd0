"""Tests for the config file and the choice of GPU architectures."""

import pytest

from kpatch.environment.architectures import (
    Architectures,
    parse_architectures,
    resolve_architectures,
)
from tests.kpatch.helpers import (
    EDITED_PATH,
    MOVED_PATH,
    get_patch_states,
    make_append_diff,
    run_cli,
    write_patches,
)
from tests.support import replace_file

SETTINGS = 'patches = ["fixes"]\nonly = ["a", "b"]\n'


@pytest.fixture
def project(tmp_path, monkeypatch):
    directory = tmp_path / "project"
    files = {
        "a.patch": make_append_diff(EDITED_PATH, "A = 1"),
        "b.patch": make_append_diff(MOVED_PATH, "B = 1"),
    }
    write_patches(directory / "fixes", files)
    monkeypatch.chdir(directory)
    return directory


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("kpatch.toml", SETTINGS),
        ("kpatch.toml", "\ufeff" + SETTINGS.replace("\n", "\r\n")),
        ("kpatch.toml", "[tool.kpatch]\n" + SETTINGS),
        ("pyproject.toml", "[project]\nname = 'x'\n[tool.kpatch]\n" + SETTINGS),
    ],
)
def test_flags_override_config_file(minimal_install, project, name, text):
    replace_file(project / name, text)
    assert list(get_patch_states("--path", minimal_install)) == ["a", "b"]
    assert list(get_patch_states("--path", minimal_install, "--only", "b")) == ["b"]
    assert list(get_patch_states("--path", minimal_install, "--skip", "b")) == ["a"]
    assert (
        "leaves none"
        in run_cli(
            "apply", "--path", minimal_install, "--skip", "a", "--skip", "b", expect=2
        ).stderr
    )
    assert (
        "no patch `a`"
        in run_cli(
            "status", "--path", minimal_install, "--no-config", "--only", "a", expect=2
        ).stderr
    )


def test_searches_parents_only_in_git_checkout(minimal_install, project, monkeypatch):
    replace_file(project / "kpatch.toml", SETTINGS)
    monkeypatch.chdir(project / "fixes")
    run_cli("status", "--path", minimal_install, "--only", "a", expect=2)
    assert list(get_patch_states("--path", minimal_install, "--config", "../kpatch.toml")) == [
        "a",
        "b",
    ]
    (project / ".git").mkdir()
    assert list(get_patch_states("--path", minimal_install)) == ["a", "b"]


def test_revert_ignores_config_selection(minimal_install, project):
    replace_file(project / "kpatch.toml", SETTINGS)
    run_cli("apply", "--path", minimal_install)
    replace_file(project / "kpatch.toml", 'patches = "fixes"\nonly = "a"\n')
    run_cli("revert", "--path", minimal_install)
    assert not (minimal_install / "vllm/_kpatch").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('# why\nskipp = ["a"]\n', "kpatch.toml:2: unknown key `skipp`.\nDid you mean `skip`?"),
        ("only = 3\n", "list of strings"),
        ('allow-partial = "yes"\n', "true or false"),
        ("only = [\n", "not valid TOML"),
        ('patches = ["gone"]\n', "gone is not a directory"),
        ('arch = ["radeon"]\n', "gfx942"),
        (b"only = ['\xe9']", "not UTF-8"),
    ],
)
def test_rejects_invalid_config_file(minimal_install, project, text, message):
    replace_file(project / "kpatch.toml", text)
    assert message in run_cli("status", "--path", minimal_install, expect=2).stderr


def test_architecture_source_priority(monkeypatch):
    unset, requested = Architectures(), parse_architectures(["GFX942:sramecc+;9.0"])
    assert requested.names == ("gfx942", "sm_90")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0 9.0+PTX")
    from_cuda = resolve_architectures(unset, unset)
    assert (from_cuda.names, from_cuda.named) == (("sm_80", "sm_90"), False)
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx950;gfx90a")
    assert resolve_architectures(unset, from_cuda).names == ("gfx90a", "gfx950")
    assert (
        resolve_architectures(unset, requested)
        == resolve_architectures(requested, from_cuda)
        == requested
    )


def test_detects_amd_gpu_from_driver(monkeypatch, tmp_path):
    for node, version in enumerate((0, 90402, 90010)):
        write_patches(tmp_path / str(node), {"properties": f"gfx_target_version {version}\n"})
    monkeypatch.setattr("kpatch.environment.architectures._AMD_NODES", tmp_path)
    assert {"gfx90a", "gfx942"} <= set(
        resolve_architectures(Architectures(), Architectures()).names
    )
