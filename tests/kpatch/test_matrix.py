"""Test `kpatch matrix`, and the download and caching of releases."""

import compileall
import zipfile

import pytest

from kpatch.environment.wheels import fetch_release
from kpatch.paths import get_cache_directory
from tests.kpatch.helpers import (
    EDITED_PATH,
    copy_minimal_release,
    make_append_diff,
    make_diff,
    read_stock_file,
    run_cli,
    run_cli_json,
    snapshot_directory,
    write_patches,
)
from tests.support import replace_file


def build_wheel(root, path, *extra_names):
    with zipfile.ZipFile(path, "w") as archive:
        for file in root.rglob("*"):
            archive.write(file, file.relative_to(root))
        archive.writestr("vllm/_C.abi3.so", "compiled")
        for name in extra_names:
            archive.writestr(name, "")
    return path


def test_reports_first_upstream_release():
    arguments = ["matrix", "0.11.2", "0.11.0", "0.15.1", "--only", "dsa-device"]
    assert run_cli(*arguments).stdout.splitlines() == [
        "patch       0.11.2    0.11.0   0.15.1",
        "dsa-device  upstream  pending  upstream",
        "dsa-device is not needed from 0.11.2 on.",
    ]
    assert (
        "| dsa-device | upstream | pending | upstream |" in run_cli(*arguments, "--markdown").stdout
    )
    assert run_cli_json(*arguments)["upstream_from"] == {"dsa-device": "0.11.2"}


def test_drift_prints_table_and_exits_1(tmp_path):
    files = {"pin.patch": make_diff("_version.py", read_stock_file("_version.py"), "x = 1\n")}
    arguments = ["matrix", "0.19.1", "0.20.2", *write_patches(tmp_path, files)]
    result = run_cli(*arguments, expect=1)
    assert result.stdout.split()[-3:] == ["pin", "pending", "drift"]
    assert "These patches do not apply to every release: pin.\n--details" in result.stderr
    assert "pin.patch:3" not in result.output
    assert "pin  0.20.2  drift: pin.patch:3" in run_cli(*arguments, "--details", expect=1).stdout
    assert (
        "| pin | 0.20.2 | drift: "
        in run_cli(*arguments, "--details", "--markdown", expect=1).stdout
    )


def test_reports_patch_upstream_in_all_releases():
    lines = run_cli("matrix", "0.36.0", "--only", "dsa-device").stdout.splitlines()
    assert lines[2:] == ["Not needed on any of these releases: dsa-device."]


def test_sorts_nightly_versions(tmp_path):
    versions = ["0.37.0", "0.37.0rc1.dev100+gb.rocm101", "0.37.0rc1", "0.37.0rc1.dev9+ga.rocm101"]
    for version in versions:
        directory = copy_minimal_release(tmp_path / version) / "vllm"
        replace_file(directory / "_version.py", f"__version__ = {version!r}\n")
        replace_file(
            directory / EDITED_PATH,
            read_stock_file(EDITED_PATH) + "END = 1\n" * ("dev9" not in version),
        )
    options = write_patches(
        tmp_path / "patches", {"end.patch": make_append_diff(EDITED_PATH, "END = 1")}
    )
    report = run_cli_json("matrix", *(tmp_path / version for version in versions), *options)
    assert report["upstream_from"] == {"end": versions[1]}


def test_fetches_rocm_wheel_for_other_python(tmp_path, monkeypatch):
    index = tmp_path / "index"
    index.mkdir()
    for version, python in (("0.34.0+rocm723", "cp312"), ("0.35.0+rocm101", "cp314")):
        with zipfile.ZipFile(
            index / f"vllm-{version}-{python}-{python}-manylinux_2_35_x86_64.whl", "w"
        ) as wheel:
            wheel.writestr("vllm/__init__.py", "")
            info = f"vllm-{version}.dist-info"
            wheel.writestr(f"{info}/METADATA", f"Name: vllm\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\n")
    options = write_patches(tmp_path / "patches", {"new.patch": make_diff("new.py", "", "X = 1\n")})
    monkeypatch.setenv("KPATCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    releases = run_cli_json("matrix", "0.35.0+rocm101", "latest", *options)["releases"]
    assert [release["vllm"]["version"] for release in releases] == ["0.35.0+rocm101"] * 2


def test_caches_wheel_from_configured_index(minimal_install, tmp_path, monkeypatch):
    index = tmp_path / "index"
    index.mkdir()
    metadata = minimal_install / "vllm-0.19.1.dist-info"
    replace_file(metadata / "METADATA", "Metadata-Version: 2.1\nName: vllm\nVersion: 0.19.1\n")
    replace_file(metadata / "WHEEL", "Wheel-Version: 1.0\n")
    name = "vllm-0.19.1-cp38-abi3-manylinux_2_31_x86_64.whl"
    wheel = build_wheel(minimal_install, index / name, "vllm/../../outside.py")
    options = write_patches(
        tmp_path / "patches", {"end.patch": make_append_diff(EDITED_PATH, "END = 1")}
    )
    monkeypatch.setenv("KPATCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    releases = run_cli_json("matrix", "latest", wheel, *options)["releases"]
    assert [(r["vllm"]["version"], r["patches"][0]["status"]) for r in releases] == [
        ("0.19.1", "pending")
    ] * 2
    assert not list(get_cache_directory().rglob("*.so"))
    assert [path.parent.name for path in tmp_path.rglob("outside.py")] == ["vllm", "vllm"]
    wheel.unlink()
    assert "Downloading" not in run_cli("matrix", "0.19.1", *options).stderr
    assert "Cannot download vLLM 0.0.7" in run_cli("matrix", "0.0.7", *options, expect=2).stderr


@pytest.mark.parametrize(
    ("release", "message"),
    [
        ("newest", "not a release"),
        ("missing.whl", "no wheel"),
        ("truncated.whl", "not a readable wheel"),
    ],
)
def test_rejects_invalid_release(tmp_path, monkeypatch, release, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KPATCH_CACHE", str(tmp_path / "cache"))
    replace_file(tmp_path / "truncated.whl", b"PK\x03\x04")
    assert message in run_cli("matrix", release, expect=2).stderr


@pytest.mark.parametrize(
    "damage", ["same-size", "truncated", "missing", "added", "no-record", "none"]
)
def test_restores_corrupted_cache(minimal_install, tmp_path, monkeypatch, damage):
    (record,) = minimal_install.glob("*.dist-info/RECORD")
    rows = record.read_text().splitlines(True)
    replace_file(
        record, "".join(row for row in rows if (minimal_install / row.split(",")[0]).is_file())
    )
    wheel = build_wheel(minimal_install, tmp_path / "vllm.whl")
    monkeypatch.setenv("KPATCH_CACHE", str(tmp_path / "cache"))
    directory = fetch_release(str(wheel))
    expected, path = snapshot_directory(directory / "vllm"), directory / "vllm" / EDITED_PATH
    {
        "same-size": lambda: path.write_text(read_stock_file(EDITED_PATH).swapcase()),
        "truncated": lambda: path.write_text(""),
        "missing": path.unlink,
        "added": path.with_name("new.py").touch,
        "no-record": (directory / record.relative_to(minimal_install)).unlink,
        "none": lambda: compileall.compile_dir(directory, quiet=1),
    }[damage]()
    messages = []
    assert fetch_release(str(wheel), messages.append) == directory
    assert snapshot_directory(directory / "vllm") == expected
    assert ["damaged" in line for line in messages] == [True] * (damage != "none")
