"""Check a local install: the patch states, the imports, and each patch's check scripts."""

from __future__ import annotations

import json
from pathlib import Path

from kpatch.api.host import Host
from kpatch.api.patch import Check, Patch
from kpatch.checks.result import CheckResult, check_fingerprint
from kpatch.checks.subprocess_runner import CheckScript, run_in_target
from kpatch.discovery.module_loader import attribute_errors_to
from kpatch.errors import KpatchError
from kpatch.native import installation
from kpatch.paths import STORE, VLLM
from kpatch.planning.status import InstallStatus


def run_checks(
    install_status: InstallStatus, host: Host, fingerprint: str | None
) -> tuple[CheckResult, ...]:
    """Run all checks of an install. If `fingerprint` is not None, the install must have it."""
    results = [_check_patches(install_status)]
    is_patched = results[0].is_ok
    if fingerprint is not None:
        results.append(check_fingerprint(install_status.install.fingerprint, fingerprint))
    scripts: list[CheckScript] = []
    results_without_script: list[CheckResult] = []
    states = {result.id: result for result in install_status.selected}
    selection = install_status.selection
    for source in install_status.catalog.sources.values():
        # An unselected patch is reported only if it is built in and --skip excluded it from a run
        # that selects all patches.
        is_skipped = source.built_in and not selection.only and selection.builtin is not False
        if source.id not in states and not is_skipped:
            continue
        patch, state = install_status.catalog.load_patch(source.id), states.get(source.id)
        for check in patch.checks:
            if state is None or state.status in ("upstream", "inapplicable"):
                reason = f"{state.status}: {state.reason}" if state else "not selected"
                results_without_script.append(
                    CheckResult(check.name, "not run", f"{patch.id} is {reason}", needed=False)
                )
                continue
            try:
                scripts.append(_prepare_script(patch, check, host if is_patched else None))
            except KpatchError as error:
                results_without_script.append(CheckResult(check.name, "failed", str(error)))
    if any(f"{VLLM}/{installation.LIBRARY_PATH}" in result.files for result in states.values()):
        check = installation.CHECK
        scripts.append(CheckScript(check.name, check.script, {}, check.optional))
    if is_patched:
        host.progress(f"Importing vLLM in {host.python}")
        results += run_in_target(
            install_status.install, _list_patched_modules(install_status), scripts
        )
    else:
        names = ["imports", *(script.name for script in scripts)]
        results += [CheckResult(name, "not run", "the patches are not applied") for name in names]
    return (*results, *results_without_script)


def _prepare_script(patch: Patch, check: Check, host: Host | None) -> CheckScript:
    """Return the script of `check` with its arguments.

    If `host` is None, the script will not run, so no arguments are prepared.
    """
    with attribute_errors_to(patch):
        arguments = check.prepare(host) if check.prepare and host else {}
        json.dumps(arguments)
        return CheckScript(check.name, Path(check.script).absolute(), arguments, check.optional)


def _check_patches(install_status: InstallStatus) -> CheckResult:
    install, selected, evaluation = (
        install_status.install,
        install_status.selected,
        install_status.evaluation,
    )
    drifted_paths = {path for result in evaluation.drifted for path in result.files}
    errors = install.get_problems(
        include_edits=not drifted_paths.issuperset(install.get_paths_by_condition("edited"))
    )
    for result in (*evaluation.blockers, *evaluation.pending, *evaluation.pending_removal):
        state = f"{result.id} is {result.status}"
        errors.append(f"{state}: {result.reason}" if result.reason else state)
    # A partly reverted patch can break a server, even if this run does not select that patch.
    reported_ids = {result.id for result in (*selected, *evaluation.pending_removal)}
    for path in install.get_paths_by_condition("undone"):
        if not reported_ids.intersection(install.record.files[path].patches):
            errors.append(f"{path} is no longer as it was written")
    if not errors and not evaluation.can_serve:
        errors.append("no selected patch is applied or upstream")
    if errors:
        return CheckResult("patches", "failed", "\n".join(errors))
    states = [result.status for result in selected]
    counts = ", ".join(f"{states.count(state)} {state}" for state in sorted(set(states)))
    files = {path for result in selected for path in result.files}
    return CheckResult("patches", "passed", f"{counts}; {len(files)} files intact")


def _list_patched_modules(install_status: InstallStatus) -> list[str]:
    paths = {path for result in install_status.selected for path in result.files}
    source_paths = [
        path
        for path in paths
        if path.endswith(".py") and install_status.install.current_contents[path] is not None
    ]
    names = [path[:-3].removesuffix("/__init__").replace("/", ".") for path in source_paths]
    # Import vLLM's modules first, as a server does: they import the added modules in a valid order.
    return sorted(
        names, key=lambda name: (STORE in name.split("."), not name.startswith(f"{VLLM}."), name)
    )
