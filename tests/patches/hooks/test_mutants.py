"""Mutation tests: renaming a name that a hook depends on must not silently break a server.

Only the newest release is mutated, because future releases are derived from it.
"""

import dataclasses
import json
from pathlib import Path

import pytest

from kpatch.api.parsed_module import ParsedModule
from kpatch.discovery.catalog import Catalog
from kpatch.environment.architectures import parse_architectures
from kpatch.environment.target import locate_target
from kpatch.planning.planner import make_plan
from kpatch.store.install import Install
from kpatch.testing import fetch_release, plan
from tests.harness.serving import ALL_TOKENS, APIS, Server
from tests.patches.hooks import mutants
from tests.patches.hooks.next_releases import get_annotated_parameters
from tests.patches.kimi.test_cases import CASES, assert_case_passes, build_case_request
from tests.support import RELEASES, copy_release, get_vllm_python, run_in_vllm, run_kpatch

CATALOG = Catalog()
KIMI_PATCHES = {
    patch_id for patch_id, source in CATALOG.sources.items() if source.path.parent.name == "kimi"
}
PATCHES_WITH_HOOKS = sorted({*KIMI_PATCHES, "aiter-causal", "cache-kernels", "server-info"})
CHECK_MODULES = sorted(
    f"patches.kimi.checks.{CATALOG.sources[patch].path.stem}" for patch in KIMI_PATCHES
)
# These are keys in OpenAI's JSON, so vLLM cannot rename them.
API_FIELD_NAMES = ("response", "reasoning_tokens")


@pytest.fixture(autouse=True)
def stub_line_numbers(monkeypatch):
    """Skip the computation of line numbers, which these tests do not use."""
    monkeypatch.setattr(ParsedModule, "get_line_numbers", lambda _, nodes: [0] * len(nodes))


def plan_for_host(patch, root):
    return plan(patch, root, arch=["host"])


def get_isolated_status(patch, root):
    """Return the status of `patch` without its required patches, which have their own mutants.

    A skipped performance hook counts as drift, because the mutation was detected.
    """
    isolated_patch = dataclasses.replace(CATALOG.load_patch(patch), requires=())
    full_plan = make_plan(
        [isolated_patch], Install(locate_target(path=root)), lambda: parse_architectures(["host"])
    )
    result = full_plan.results[patch]
    return "drift" if "skipped performance hooks" in result.reason else result.status


def iter_static_mutants(version):
    """Yield (mutant, patch id) for each name that the patch declares or uses in an edit."""
    sources, annotated_parameters = (
        mutants.ReleaseTree(fetch_release(version)),
        get_annotated_parameters(),
    )
    for patch in PATCHES_WITH_HOOKS:
        result = plan_for_host(patch, version)
        for path in result.files:
            if path.endswith(".json") and "surface" in path:
                surface = path.removeprefix("_kpatch/").removesuffix(".json").replace("/", ".")
                candidates = mutants.iter_declaration_mutants(
                    sources, surface, json.loads(result.text(path))
                )
            elif sources.exists(path):
                candidates = mutants.iter_edit_mutants(
                    path, sources.read(path), result.text(path), annotated_parameters
                )
            else:
                continue
            yield from ((mutant, patch) for mutant in candidates if mutant)


def trace_attribute_mutants(version, directory):
    root = copy_release(version, directory)
    assert run_kpatch("apply", "--path", root, "--skip=cache-kernels").returncode == 0
    process = run_in_vllm(
        version, root, Path(__file__).with_name("trace_attributes.py"), *CHECK_MODULES, warm=True
    )
    sources = mutants.ReleaseTree(fetch_release(version))
    accessed = json.loads(process.stdout.splitlines()[-1])
    return set(filter(None, (mutants.create_attribute_mutant(sources, *pair) for pair in accessed)))


def assert_harmless_or_detected(mutant, version, root):
    options = ["--path", root, "--python", get_vllm_python(version), "--skip=cache-kernels"]
    with mutant.apply_temporarily(root):
        assert run_kpatch("apply", *options).returncode == 0
        if run_kpatch("verify", *options).returncode == 0:
            with Server(version, root) as server:
                for api in APIS:
                    for case in (
                        case for case in CASES if build_case_request(api, case) is not None
                    ):
                        assert_case_passes(server, api, case, (ALL_TOKENS,))
        assert run_kpatch("revert", *options).returncode == 0


@pytest.mark.long
@pytest.mark.first
@pytest.mark.parametrize("version", RELEASES[-1:])
def test_renames_are_detected_or_harmless(version, tmp_path):
    patches_by_mutant = {}
    for mutant, patch in iter_static_mutants(version):
        patches_by_mutant.setdefault(mutant, []).append(patch)
    accessed = trace_attribute_mutants(version, tmp_path / "traced")
    known_spans = {(mutant.name, span) for mutant in patches_by_mutant for span in mutant.spans}
    for mutant in accessed:
        is_new = known_spans.isdisjoint((mutant.name, span) for span in mutant.spans)
        if is_new and mutant.name not in API_FIELD_NAMES:
            patches_by_mutant[mutant] = PATCHES_WITH_HOOKS
    assert len(accessed) > 40
    assert {"output", "delta_message", "finish_reason"} <= {
        mutant.name for mutant in patches_by_mutant
    }

    root = copy_release(version, tmp_path / "mutant")
    assert {get_isolated_status(patch, root) for patch in PATCHES_WITH_HOOKS} == {"pending"}
    survivors = []
    for mutant, patches in patches_by_mutant.items():
        with mutant.apply_temporarily(root):
            if not any(get_isolated_status(patch, root) == "drift" for patch in patches):
                survivors.append(mutant)
    print(f"{len(patches_by_mutant)} mutants; not drift:", *survivors, sep="\n")
    assert len(survivors) <= 2, (
        "Each survivor needs a slow server test. Declare its name in a surface."
    )
    for mutant in survivors:
        assert KIMI_PATCHES.intersection(patches_by_mutant[mutant]), (
            f"No Kimi response tests {mutant}."
        )
        assert_harmless_or_detected(mutant, version, root)
