"""Verify that an install, or a running server, is patched and works."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from kpatch.api.patch import Patch
from kpatch.checks.http.baseline import check_baseline, read_baseline
from kpatch.checks.http.drafts import check_drafts
from kpatch.checks.http.endpoint import Endpoint, create_endpoint, has_timeout
from kpatch.checks.http.metrics import (
    check_required_patches,
    check_server_fingerprint,
    read_metrics,
)
from kpatch.checks.http.models import ServedModel, choose_model
from kpatch.checks.http.workload import read_requests, run_workload
from kpatch.checks.local import run_checks
from kpatch.checks.result import CheckResult
from kpatch.discovery.catalog import Catalog
from kpatch.discovery.module_loader import attribute_errors_to
from kpatch.operations.commit import create_host
from kpatch.operations.context import OperationContext
from kpatch.planning.status import InstallStatus

_RUST_FRONTEND_RESULT = CheckResult(
    "front-end",
    "failed",
    "the server runs vLLM's Rust front end, which bypasses every Kimi patch and reports no "
    "fingerprint",
)


class VerifyResult(NamedTuple):
    install_status: InstallStatus
    checks: tuple[CheckResult, ...]


def verify_install(context: OperationContext, *, fingerprint: str | None = None) -> VerifyResult:
    with context.open_install() as install:
        install_status = context.compute_status(install)
        context.report_warnings(install_status.warnings)
        host = create_host(install_status, context.progress)
        return VerifyResult(install_status, run_checks(install_status, host, fingerprint))


class ServerCriteria(NamedTuple):
    """What a server must satisfy in addition to the default checks."""

    fingerprint: str | None = None
    required_patches: tuple[str, ...] = ()
    min_draft_acceptance: float | None = None
    requests_file: Path | None = None
    baseline_file: Path | None = None


class ServerVerifyResult(NamedTuple):
    url: str
    model: str
    fingerprint: str | None
    patches: list[str]
    inactive: tuple[str, ...]
    draft_acceptance: float | None
    requests: dict[str, object] | None
    checks: tuple[CheckResult, ...]


def verify_server(
    url: str,
    criteria: ServerCriteria,
    *,
    model: str | None,
    timeout: float,
    progress: Callable[[str], None],
) -> ServerVerifyResult:
    """Check the server at `url`: its patches, its responses, and its draft acceptance."""
    endpoint = create_endpoint(url, timeout)
    requests = read_requests(criteria.requests_file) if criteria.requests_file else None
    baseline = read_baseline(criteria.baseline_file) if criteria.baseline_file else None
    served_model = choose_model(endpoint, model)
    before = read_metrics(endpoint)
    catalog = Catalog()
    built_in_patches = list(map(catalog.load_patch, catalog.sources))
    response_checks = _run_patch_checks(built_in_patches, endpoint, served_model, progress)
    summary = None
    if requests and any(has_timeout(check.detail) for check in response_checks):
        response_checks.append(CheckResult("requests", "not run", "an earlier request timed out"))
    elif requests:
        validate_calls = next(filter(None, (patch.validate_calls for patch in built_in_patches)))
        summary, result = run_workload(
            endpoint, served_model.name, requests, validate_calls, progress
        )
        response_checks += [result, check_baseline(baseline, summary)] if baseline else [result]
    after = read_metrics(endpoint)
    checks = [
        _RUST_FRONTEND_RESULT
        if served_model.has_rust_frontend
        else check_server_fingerprint((before, after), criteria.fingerprint)
    ]
    if criteria.required_patches:
        checks.append(check_required_patches((before, after), criteria.required_patches))
    checks += [*response_checks, check_drafts(before, after, criteria.min_draft_acceptance)]
    actual_fingerprint, patches = next(iter(before.patches_by_fingerprint.items()), (None, []))
    return ServerVerifyResult(
        endpoint.url,
        served_model.name,
        actual_fingerprint,
        patches,
        tuple(map(endpoint.redact_api_key, before.inactive)),
        after.drafts.acceptance_rate,
        summary._asdict() if summary else None,
        tuple(check._replace(detail=endpoint.redact_api_key(check.detail)) for check in checks),
    )


def _run_patch_checks(
    patches: list[Patch],
    endpoint: Endpoint,
    served_model: ServedModel,
    progress: Callable[[str], None],
) -> list[CheckResult]:
    results: list[CheckResult] = []
    for patch in patches:
        if patch.ask_server:
            with attribute_errors_to(patch):
                results += patch.ask_server(endpoint, served_model, progress)
    return results
