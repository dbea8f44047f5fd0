"""Encode and decode `_kpatch/record.json`, which lists the patched files. See docs/record.md."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from kpatch.environment.architectures import Architectures
from kpatch.environment.package import get_display_name
from kpatch.errors import KpatchError
from kpatch.paths import RECORD, VLLM, compute_sha256, is_patchable, split_path
from kpatch.result import PatchResult, PatchWarning

FORMAT = 2
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class FileEntry:
    original: str | None
    """The hash of the file before any patch; None if a patch added it."""
    written: str | None
    """The hash of the content that kpatch wrote; None if a patch deleted the file."""
    patches: tuple[str, ...]
    earlier: tuple[str | None, ...] = ()
    """The hashes of earlier kpatch content that the file may have during an unfinished write."""
    recipe: str | None = None
    mode: int | None = None
    """The mode of a deleted file, which is needed to restore it."""
    row: str | None = None
    """The file's line in the distribution's RECORD before any patch."""


@dataclass(frozen=True)
class Record:
    vllm: str = ""
    unfinished: bool = False
    patches: Mapping[str, PatchResult] = field(default_factory=dict)
    digests: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, FileEntry] = field(default_factory=dict)
    consulted: Mapping[str, str | None] = field(default_factory=dict)
    architectures: Architectures | None = None
    packages: Mapping[str, str | None] = field(default_factory=dict)
    """The version of each other package that a patch queried; None if it was not installed."""
    native_cache: Mapping[str, Any] = field(default_factory=dict)
    """The data from vLLM's csrc/ that planning these patches needs. See `NativeSources`."""

    @property
    def applied_ids(self) -> list[str]:
        return [result.id for result in self.patches.values() if result.status == "applied"]

    def get_version(self, package: str) -> str | None:
        return self.vllm if package == VLLM else self.packages.get(package)

    def to_bytes(self) -> bytes:
        body = {
            "format": FORMAT,
            "vllm": self.vllm,
            "unfinished": self.unfinished,
            "patches": [
                _encode_patch_result(result, self.digests[result.id])
                for result in self.patches.values()
            ],
            "files": {path: vars(entry) for path, entry in self.files.items()},
            "consulted": self.consulted,
            "architectures": self.architectures and self.architectures._asdict(),
            "packages": self.packages,
        }
        if self.native_cache:
            body["native"] = self.native_cache
        body["checksum"] = _compute_checksum(body)
        return json.dumps(body, indent=1, sort_keys=True).encode() + b"\n"


def decode_record(data: bytes, package: str = VLLM) -> Record:
    """Parse and validate a record. `package` is the package that contains this copy."""
    record_path = f"{package}/{RECORD}"
    try:
        body = _require_type(json.loads(data), dict)
        if _require_type(body["format"], int) > FORMAT:
            raise KpatchError(
                f"{record_path} has format {body['format']}, from a newer kpatch; "
                f"this one reads up to format {FORMAT}.",
                hint="Upgrade kpatch. Nothing was changed.",
            )
        checksum = body.pop("checksum")
        record = _decode_body(_migrate_format_1(body) if body["format"] == 1 else body)
        if checksum != _compute_checksum(body):
            raise ValueError("its checksum does not match")
    except KeyError as error:
        raise build_corruption_error(
            f"{record_path} is damaged: it lacks the key {error}", package
        ) from None
    except (ValueError, TypeError, RecursionError) as error:
        raise build_corruption_error(f"{record_path} is damaged: {error}", package) from None
    return record


def build_corruption_error(message: str, package: str) -> KpatchError:
    return KpatchError(
        f"{message}.",
        hint="Nothing was changed. Restore it from a backup, or reinstall: uninstall "
        f"{get_display_name(package)}, delete what is left of {package}/, install it again and run "
        "`kpatch apply`.",
    )


def _compute_checksum(body: dict[str, Any]) -> str:
    return compute_sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def _migrate_format_1(body: dict[str, Any]) -> dict[str, Any]:
    """Convert a format 1 record, which covers only vLLM and has paths relative to vllm/."""

    def to_full_path(path: object) -> str:
        return f"{VLLM}/{_require_type(path, str)}"

    def convert_keys(key: str) -> dict[str, object]:
        return {to_full_path(path): value for path, value in _require_type(body[key], dict).items()}

    patches = [
        {**patch, "files": list(map(to_full_path, patch["files"]))} for patch in body["patches"]
    ]
    paths = {key: convert_keys(key) for key in ("files", "consulted")}
    return {**body, **paths, "patches": patches, "packages": {}}


def _decode_body(body: dict[str, Any]) -> Record:
    packages = _require_type(body["packages"], dict)
    decode_path = partial(_decode_path, {VLLM, *packages})
    patch_entries = _require_type(body["patches"], list)
    patches = {
        result.id: result
        for result in (
            _decode_patch_result(patch_entry, decode_path) for patch_entry in patch_entries
        )
    }
    files = {
        decode_path(path): _decode_file_entry(entry)
        for path, entry in _require_type(body["files"], dict).items()
    }
    for result in patches.values():
        if unlisted := set(result.files).difference(files):
            raise ValueError(f"it has no entry for {min(unlisted)}")
    return Record(
        _require_type(body["vllm"], str),
        _require_type(body["unfinished"], bool),
        patches,
        {patch["id"]: _require_type(patch["digest"], str) for patch in patch_entries},
        files,
        {
            decode_path(path): _decode_hash(digest)
            for path, digest in _require_type(body["consulted"], dict).items()
        },
        None if body["architectures"] is None else _decode_architectures(body["architectures"]),
        {name: version and _require_type(version, str) for name, version in packages.items()},
        _require_type(body.get("native", {}), dict),
    )


def _encode_patch_result(result: PatchResult, digest: str) -> dict[str, object]:
    return {
        "id": result.id,
        "status": result.status,
        "reason": result.reason,
        "files": result.files,
        "cautions": result.warnings,
        "requires": result.requires,
        "digest": digest,
    }


def _decode_patch_result(
    patch: dict[str, Any], decode_path: Callable[[object], str]
) -> PatchResult:
    if patch["status"] not in ("applied", "upstream", "inapplicable"):
        raise ValueError(f"{patch['status']!r} is not a recorded state")
    return PatchResult(
        _require_type(patch["id"], str),
        patch["status"],
        _require_type(patch["reason"], str),
        tuple(map(decode_path, patch["files"])),
        tuple(PatchWarning(*_decode_strings(warning)) for warning in patch["cautions"]),
        _decode_strings(patch["requires"]),
    )


def _decode_file_entry(entry: dict[str, Any]) -> FileEntry:
    return FileEntry(
        _decode_hash(entry["original"]),
        _decode_hash(entry["written"]),
        _decode_strings(entry["patches"]),
        tuple(map(_decode_hash, entry["earlier"])),
        entry["recipe"] and _require_type(entry["recipe"], str),
        entry["mode"] and _require_type(entry["mode"], int),
        entry["row"] and _require_type(entry["row"], str),
    )


def _decode_architectures(fields: dict[str, Any]) -> Architectures:
    return Architectures(
        _decode_strings(fields["names"]),
        _require_type(fields["named"], bool),
        _require_type(fields["origin"], str),
    )


def _require_type(value: object, expected_type: type[_Value]) -> _Value:
    if not isinstance(value, expected_type):
        raise TypeError(f"expected {expected_type.__name__}, got {value!r:.40}")
    return value


def _decode_strings(values: object) -> tuple[str, ...]:
    return tuple(_require_type(value, str) for value in _require_type(values, list))


def _decode_path(packages: set[str], value: object) -> str:
    path = _require_type(value, str)
    package, relative_path = split_path(path)
    if not (package in packages and package.isidentifier() and is_patchable(relative_path)):
        raise ValueError(f"the path {value!r} leads outside the install's sources")
    return path


def _decode_hash(value: object) -> str | None:
    if value is None:
        return None
    digest = _require_type(value, str)
    if len(digest) != 64 or digest.strip("0123456789abcdef"):
        raise ValueError(f"{digest!r:.80} is not a SHA-256 hash")
    return digest
