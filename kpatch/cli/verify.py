"""The `kpatch verify` command."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from kpatch.checks.http.drafts import DEFAULT_MIN_ACCEPTANCE
from kpatch.checks.http.endpoint import has_request_failure
from kpatch.checks.result import CheckResult
from kpatch.cli.shared import terminal
from kpatch.cli.shared.install_report import serialize_status
from kpatch.cli.shared.junit import write_junit
from kpatch.cli.shared.options import PATH_TYPE, build_context, format_examples, install_options
from kpatch.errors import CommandFailedError, KpatchError
from kpatch.operations.verify import ServerCriteria, verify_install, verify_server

_DEFAULT_TIMEOUT_SECONDS = 300
_SERVER_OPTIONS = ("url", "model", "timeout", "min_draft_acceptance", "requests", "baseline")
_COMMON_OPTIONS = ("fingerprint", "require", "junit", "as_json", "no_config")
_ADVICE_BY_CHECK = {
    "front-end": "Unset VLLM_USE_RUST_FRONTEND, or set it to `auto`, and restart the server.",
    "fingerprint": "The server does not run the install that you expect. Restart it from the "
    "patched environment; `kpatch verify` there checks the install itself.",
    "require": "Apply each required patch, change the flags that keep it inactive, and restart.",
    "answers": "Do not send traffic to this server. Check its quantization, KV cache type and "
    "attention backend; KPATCH_KERNELS=0 disables kpatch's cache kernels.",
    "baseline": "`requests` lists the affected lines of the --requests file.",
    "requests": "`requests` shows the server's errors for the lines of the --requests file.",
    "drafts": "Check --speculative-config, and that the draft model matches the target model.",
}
_PROBE_ADVICE = (
    "The server runs the patched install, so a restart will not help. Each check shows the "
    "response."
)


@click.command(
    epilog=format_examples(
        "verify",
        "verify --junit verify.xml --fingerprint $EXPECTED",
        "verify --url http://localhost:8000 --require 'kimi-*'",
        "verify --url http://localhost:8000 --requests ours.jsonl --baseline old.json",
    )
)
@install_options
@click.option(
    "--fingerprint", metavar="X", help="Also check that the install has this fingerprint."
)
@click.option(
    "--junit", metavar="FILE", type=PATH_TYPE, help="Also write the results as JUnit XML."
)
@click.option(
    "--url",
    metavar="URL",
    help="Check a running server, not an install. Its key is read from KPATCH_API_KEY or "
    "VLLM_API_KEY.",
)
@click.option(
    "--model", metavar="NAME", help="With --url: the model. Default: the first one listed."
)
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=float,
    default=_DEFAULT_TIMEOUT_SECONDS,
    help=f"With --url: the timeout of each request. Default: {_DEFAULT_TIMEOUT_SECONDS}.",
)
@click.option(
    "--min-draft-acceptance",
    metavar="SHARE",
    type=float,
    help="With --url: fail if a lower share of draft tokens is accepted, from 0 to 1. "
    f"Default: {DEFAULT_MIN_ACCEPTANCE}, if the server drafts.",
)
@click.option(
    "--requests",
    metavar="FILE",
    type=PATH_TYPE,
    help="With --url: also send these chat requests, one JSON body a line.",
)
@click.option(
    "--baseline",
    metavar="REPORT",
    type=PATH_TYPE,
    help="With --requests: fail if the results are worse than in this earlier --json report.",
)
def run_command(
    url: str | None,
    model: str | None,
    timeout: float,
    fingerprint: str | None,
    junit: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Check that the patches are applied, can be imported, and work."""
    _reject_inapplicable_options(has_url=url is not None)
    if url is None:
        install_status, checks = verify_install(build_context(options), fingerprint=fingerprint)
        subject = serialize_status(install_status) if as_json else install_status.install.title
        hint = _get_install_hint(checks, install_status.install.target.python_hint)
    else:
        criteria = _build_server_criteria(fingerprint, options)
        subject, checks, hint = _check_server(url, model, timeout, criteria, as_json=as_json)
    try:
        _print_checks(subject, checks)
    finally:
        if junit:
            write_junit(junit, checks)
    if failed := [check.name for check in checks if not check.is_ok]:
        raise CommandFailedError(f"These checks did not pass: {', '.join(failed)}.", hint=hint)


def _reject_inapplicable_options(*, has_url: bool) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        name = option.name or ""
        is_on_command_line = context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        if (
            is_on_command_line
            and name not in _COMMON_OPTIONS
            and (name in _SERVER_OPTIONS) != has_url
        ):
            subject = (
                "an install, not for --url" if has_url else "a running server, and needs --url"
            )
            raise KpatchError(f"{option.opts[0]} is for {subject}.", hint="Remove that option.")


def _build_server_criteria(fingerprint: str | None, options: Mapping[str, Any]) -> ServerCriteria:
    min_acceptance = options["min_draft_acceptance"]
    if min_acceptance is not None and not 0 <= min_acceptance <= 1:
        raise KpatchError(
            f"--min-draft-acceptance {min_acceptance:g} is out of range.",
            hint="Pass a share from 0 to 1, such as 0.3 for 30%.",
        )
    if options["baseline"] and not options["requests"]:
        raise KpatchError(
            "--baseline compares the results of --requests, which is missing.",
            hint="Pass the --requests file with which the baseline was measured.",
        )
    return ServerCriteria(
        fingerprint, options["require"], min_acceptance, options["requests"], options["baseline"]
    )


def _check_server(
    url: str, model: str | None, timeout: float, criteria: ServerCriteria, *, as_json: bool
) -> tuple[str | dict[str, object], tuple[CheckResult, ...], str]:
    result = verify_server(
        url, criteria, model=model, timeout=timeout, progress=terminal.print_progress
    )
    fields = {key: value for key, value in result._asdict().items() if key != "checks"}
    subject = fields if as_json else f"{result.model} at {result.url}"
    return subject, result.checks, _get_server_hint(result.checks, result.inactive)


def _get_server_hint(checks: Sequence[CheckResult], inactive: Sequence[str]) -> str:
    failed = {check.name: check.detail for check in checks if not check.is_ok}
    for name in ("front-end", "fingerprint"):
        if name in failed:
            return _ADVICE_BY_CHECK[name]
    if any(map(has_request_failure, failed.values())):
        return "The server is patched, but did not respond. See its log, or increase --timeout."
    advice = dict.fromkeys(_ADVICE_BY_CHECK.get(name, _PROBE_ADVICE) for name in failed)
    return "\n".join([*advice, *(f"Not active there: {line}" for line in inactive)])


def _print_checks(subject: str | Mapping[str, object], checks: Sequence[CheckResult]) -> None:
    """Print the results. `subject` is the title of a table, or the first fields of JSON output."""
    if isinstance(subject, str):
        terminal.print_line(subject)
        terminal.print_table([(check.name, check.status, check.detail) for check in checks])
        counts = Counter(check.status for check in checks)
        totals = ", ".join(f"{count} {status}" for status, count in counts.items())
        terminal.print_line(f"{terminal.format_count(len(checks), 'check')}: {totals}.")
    else:
        failed = [check for check in checks if not check.is_ok]
        terminal.print_json(
            {**subject, "checks": [check._asdict() for check in checks], "ok": not failed}
        )
        # JSON is usually redirected to a file, so also print the failures to stderr.
        for check in failed:
            terminal.print_progress(f"{check.name}: {check.status}: {check.detail}")


def _get_install_hint(checks: Sequence[CheckResult], python_hint: str) -> str:
    failed = [check.name for check in checks if not check.is_ok]
    if "patches" in failed:
        return "Run `kpatch apply`; `kpatch status` has details."
    if "imports" in failed and python_hint:
        return python_hint
    if not any(check.status == "failed" for check in checks):
        return (
            "No check failed, but these could not run, so their patches are not verified. Update "
            "kpatch, or check a running server with `kpatch verify --url`."
        )
    return "Do not serve from this install; `kpatch revert` restores vLLM."
