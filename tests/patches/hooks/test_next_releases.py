"""Tests on synthetic releases: a refactoring must be tolerated, and a real change is drift."""

import itertools
import json
import math

import pytest

from kpatch.discovery.catalog import Catalog
from kpatch.testing import plan
from tests.harness.serving import APIS, Server
from tests.kpatch.helpers import run_cli, run_cli_json
from tests.patches.hooks import next_releases
from tests.patches.kimi.test_cases import CASES, assert_case_passes, build_case_request
from tests.support import RELEASES, copy_release, get_warm_python, run_kpatch

NEWEST = RELEASES[-1]
CHAT = "entrypoints/openai/chat_completion/serving.py"
RESPONSES = "entrypoints/openai/responses/serving.py"
DETOKENIZER = "v1/engine/detokenizer.py"
RENDERER = "renderers/base.py"
# Pytest needs the number of rounds at collection, before the modules are known. It is the smallest
# number that `split_into_rounds` accepts, and `test_rounds_separate_every_module_pair` checks that.
ROUND_COUNT = 8
# For each hook that only improves performance: edits to its target that preserve behavior.
TARGET_REFACTORINGS = {
    "running-usage": [(CHAT, r"tuple\(generated_token_ids\[i\]\)", "(*generated_token_ids[i],)")],
    "invocation-counter": [("parser/metrics.py", r"\b_tool_call_parser_invocations\b", "_counter")],
    "stats-copy": [("v1/engine/output_processor.py", r"copy\.(copy\(self\.stats)", r"copy.deep\1")],
    "text-in-place": [(DETOKENIZER, r"(self\.output_text) \+= (self\.decode_n)", r"\1 = \1 + \2")],
    "quick-replies": [(DETOKENIZER, r"\btoken_ids\b(?!=)", "ids_so_far")],
    "quick-prompts": [("tokenizers/hf.py", r"def get_cached_tokenizer\(", "def _cached(")],
    "remember-chats": [(RENDERER, r"\bself(\.tokenize_prompts_async\()", r"type(self)\1self, ")],
    "remember-completions": [],
    "history-cache": [],
    "history-cache-template": [
        ("renderers/hf.py", r"\bresolve_chat_template_kwargs\(", "_resolve_kwargs("),
        ("renderers/hf.py", r"\Z", "\nresolve_chat_template_kwargs = _resolve_kwargs\n"),
    ],
    "fast-id-validation": [(RENDERER, r"\bmax_input_id\b", "largest_id")],
    "fast-input-validation": [
        (
            "entrypoints/openai/responses/protocol.py",
            r"(?m)^    instructions: str \| None = None",
            "    instructions: None | str = None",
        )
    ],
    "fast-id-packing": [("v1/engine/core_client.py", r"\b_with_packed_prompt\b", "_pack_prompt")],
    "remember-segments": [
        (
            RENDERER,
            r"(?s)(def render_chat_async\(.*?) +prompt_extras: .*?\n(.*?)    \):\n",
            r'\1\2        **extras,\n    ):\n        prompt_extras = extras.get("prompt_extras")\n',
        )
    ],
}
# Required hooks edit the same statement as these, so no refactoring makes kpatch skip only these.
ROUTER_HOOKS = ("repeated-chunks", "messages-deltas", "responses-deltas")
TARGET_REFACTORINGS["quick-prompts"].append(
    ("tokenizers/hf.py", r"\Z", "\nget_cached_tokenizer = _cached\n")
)


def build_options(root):
    return ["--path", root, "--python", get_warm_python(NEWEST), "--arch", "host"]


def assert_serves_correctly(root):
    apply_result = run_cli("apply", *build_options(root))
    verify_process = run_kpatch("verify", *build_options(root))
    assert verify_process.returncode == 0, verify_process.stdout
    with Server(NEWEST, root) as server:
        for api in APIS:
            for case in (case for case in CASES if build_case_request(api, case) is not None):
                assert_case_passes(server, api, case, (3,))
    return apply_result.stderr


@pytest.fixture(scope="module")
def stock_baseline(tmp_path_factory):
    """The modules that the patches depend on, and each patch's status, in the stock release."""
    root = copy_release(NEWEST, tmp_path_factory.mktemp("stock"))
    patches = run_cli_json("apply", "--path", root, "--arch", "host")["patches"]
    return next_releases.list_required_modules(root), {
        patch["id"]: patch["status"] for patch in patches
    }


def get_statuses(root):
    patches = run_cli_json("status", "--path", root, "--arch", "host")["patches"]
    return {patch["id"]: patch["status"].replace("pending", "applied") for patch in patches}


@pytest.mark.first
def test_tolerates_moved_modules_and_renamed_settings(stock_baseline, tmp_path):
    modules, expected_statuses = stock_baseline
    root = copy_release(NEWEST, tmp_path)
    next_releases.rename_settings(root)
    next_releases.move_modules_and_update_imports(root, modules)
    assert len(modules) > 40
    assert "warning" not in assert_serves_correctly(root)
    assert get_statuses(root) == expected_statuses


def split_into_rounds(modules):
    """Return the fewest subsets of `modules` that separate every ordered pair of modules.

    Each module is in a different combination of half of the rounds. No such combination contains
    another, so for any modules A and B, some round has A and does not have B.
    """
    round_count = next(n for n in itertools.count(2) if math.comb(n, n // 2) >= len(modules))
    combinations = itertools.combinations(range(round_count), round_count // 2)
    rounds_by_module = dict(zip(modules, combinations, strict=False))
    return [
        [module for module in modules if index in rounds_by_module[module]]
        for index in range(round_count)
    ]


def test_rounds_separate_every_module_pair(stock_baseline):
    modules, _ = stock_baseline
    rounds = split_into_rounds(modules)
    assert len(rounds) == ROUND_COUNT, f"Set ROUND_COUNT to {len(rounds)}."
    for moved, unmoved in itertools.permutations(modules, 2):
        assert any(moved in subset and unmoved not in subset for subset in rounds), (moved, unmoved)


@pytest.mark.long
@pytest.mark.first
@pytest.mark.parametrize("round_index", range(ROUND_COUNT))
def test_tolerates_subset_of_moved_modules(round_index, stock_baseline, tmp_path):
    """No lookup of a module may depend on whether another module has moved."""
    modules, expected_statuses = stock_baseline
    root = copy_release(NEWEST, tmp_path)
    next_releases.move_modules_and_update_imports(root, split_into_rounds(modules)[round_index])
    assert "warning" not in assert_serves_correctly(root)
    assert get_statuses(root) == expected_statuses


@pytest.mark.long
@pytest.mark.first
def test_tolerates_new_base_classes_and_renamed_packages(tmp_path):
    root = copy_release(NEWEST, tmp_path)
    next_releases.move_methods_to_base(
        root, CHAT, "OpenAIServingChat", "chat_completion_full_generator"
    )
    next_releases.move_methods_to_base(
        root, RESPONSES, "OpenAIServingResponses", "_create_response_logprobs"
    )
    next_releases.move_methods_to_base(root, RENDERER, "BaseRenderer", "render_chat_async")
    for module in ("outputs", "entrypoints.anthropic.api_router", "v1.engine.detokenizer"):
        next_releases.move_module_with_shim(root, module)
    next_releases.replace_pattern(
        root, "entrypoints/serve/tokenize/api_router.py", "def detokenize", "def to_text"
    )
    for name, new in (("PrometheusResponse", "Text"), (r"\bregistry\b(?!=)", "local_registry")):
        next_releases.replace_pattern(
            root, "entrypoints/serve/instrumentator/metrics.py", name, new
        )
    next_releases.replace_pattern(root, RESPONSES, "default_max_tokens", "limit")
    next_releases.rename_package(root, "vllm.v1.structured_output", "vllm.v1.grammars")
    next_releases.rename_package(root, "vllm.entrypoints.anthropic", "vllm.entrypoints.messages")
    next_releases.rename_package(root, "vllm.renderers", "vllm.rendering")
    assert "warning" not in assert_serves_correctly(root)


@pytest.mark.first
def test_tolerates_renamed_and_added_parameters(tmp_path):
    renamed = next_releases.get_annotated_parameters()
    renamed["parse_delta"] = {"delta_text", "delta_token_ids", "request", "prompt_token_ids"}
    renamed["_create_response_logprobs"] = {"token_ids", "logprobs", "tokenizer", "top_logprobs"}
    root = copy_release(NEWEST, tmp_path)
    next_releases.change_parameters(root, renamed)
    assert sum(map(len, renamed.values())) > 40
    assert "warning" not in assert_serves_correctly(root)
    assert 'request="the_request"' in (root / "vllm" / CHAT).read_text()


def test_every_speed_hook_has_refactoring():
    catalog = Catalog()
    hooks = [hook for patch in map(catalog.load_patch, catalog.sources) for hook in patch.hooks]
    speed_hooks = {hook.name for hook in hooks if hook.speed_only and not hook.backport}
    assert speed_hooks == {*TARGET_REFACTORINGS, *ROUTER_HOOKS}


@pytest.mark.first
@pytest.mark.parametrize(
    "hooks",
    [
        [
            "running-usage",
            "invocation-counter",
            "stats-copy",
            "text-in-place",
            "quick-replies",
            "remember-chats",
        ],
        pytest.param(["quick-prompts", "remember-segments"], marks=pytest.mark.long),
        pytest.param(list(TARGET_REFACTORINGS), marks=pytest.mark.long),
    ],
    ids=["most", "tokenizer", "all"],
)
def test_skips_speed_hook_with_warning(hooks, tmp_path):
    root = copy_release(NEWEST, tmp_path)
    for hook in hooks:
        for edit in TARGET_REFACTORINGS[hook]:
            next_releases.replace_pattern(root, *edit)
    warnings = assert_serves_correctly(root)
    status = run_cli("status", "--path", root)
    for hook in hooks:
        assert f"skips the hook {hook}" in warnings
        assert hook in status.stdout
        assert f"skips the hook {hook}" in status.stderr


@pytest.mark.long
@pytest.mark.first
@pytest.mark.parametrize(
    "names",
    [
        ("SlowIncrementalDetokenizer", "detokenize_incrementally", "render_cmpl_async"),
        ("decode_next", "chat_completion_stream_generator", "prompt_extras"),
        ("get_cached_tokenizer",),
    ],
)
def test_tolerates_renamed_speed_hook_target(names, tmp_path):
    root = copy_release(NEWEST, tmp_path)
    next_releases.rename_everywhere(root, *names)
    assert "which only improves performance" in assert_serves_correctly(root)


@pytest.mark.parametrize(
    ("patch", "path", "old", "new", "expected_text"),
    [
        ("kimi-parsers", RESPONSES, r"(def _create_response_logprobs\(\s*self,)", r"\1 n,", "n, "),
        (
            "kimi-parsers",
            "entrypoints/openai/responses/context.py",
            r"(def record_first_content_token\(\s*self),[^)]*\)",
            r"\1)",
            "expected 1 positional",
        ),
        (
            "kimi-parsers",
            "entrypoints/generate/base/protocol.py",
            r"(class DeltaToolCall\(.*\n)",
            r"\1    position: int\n",
            "expected the field `position` to be optional",
        ),
        (
            "kimi-parsers",
            "reasoning/abs_reasoning_parsers.py",
            r"(def is_reasoning_end\(self,)",
            r"\1 start: int,",
            "is_reasoning_end",
        ),
        (
            "kimi-requests",
            "entrypoints/openai/responses/api_router.py",
            r"def responses\(",
            "def responses(app, ",
            "`request` as parameter 1",
        ),
        (
            "kimi-strict-tools",
            "config/model.py",
            r"def get_vocab_size\(self",
            "def get_vocab_size(self, *, padded: bool",
            "without `padded`",
        ),
    ],
)
def test_changed_arity_is_drift(patch, path, old, new, expected_text, tmp_path):
    root = copy_release(NEWEST, tmp_path)
    next_releases.replace_pattern(root, path, old, new)
    result = plan(patch, root)
    assert result.status == "drift"
    assert f"vllm/{path}" in result.reason
    assert expected_text in result.reason


def test_ambiguous_moved_class_is_drift(tmp_path):
    root = copy_release(NEWEST, tmp_path)
    _, new = next_releases.move_module(root, "entrypoints.openai.chat_completion.serving")
    new.with_name("duplicate.py").write_text(new.read_text())
    result = plan("kimi-parsers", root)
    assert result.status == "drift"
    assert all(name in result.reason for name in ("found 2", new.name, "duplicate.py"))


def test_apply_reports_all_drift(tmp_path):
    root = copy_release(NEWEST, tmp_path)
    renamed = [
        ("kimi-parsers", CHAT, "finish_reason_sent"),
        ("kimi-parsers", RESPONSES, "_process_simple_streaming_events"),
        ("kimi-parsers", "outputs.py", "stop_reason"),
        ("kimi-parsers", "entrypoints/openai/responses/context.py", "streamed_output_items"),
        ("kimi-requests", "renderers/hf.py", "apply_chat_template"),
        ("kimi-requests", "renderers/params.py", "max_total_tokens"),
        ("kimi-strict-tools", "parser/abstract_parser.py", "_apply_structural_tag"),
        ("aiter-causal", "v1/attention/backends/rocm_aiter_fa.py", "chunk_idx"),
    ]
    for _, path, name in renamed:
        next_releases.replace_pattern(root, path, rf"\b{name}\b", "renamed")
    lines = run_cli("apply", "--path", root, "--arch", "host", expect=1).stderr.splitlines()
    for patch, path, name in renamed:
        expected_texts = (f"{patch}: drift: vllm/{path}", name)
        assert sum(all(text in line for text in expected_texts) for line in lines) == 1, (
            expected_texts
        )
    assert lines[-1].endswith(f"is {NEWEST}: pip install vllm=={NEWEST}")
    assert not (root / "vllm/_kpatch").exists()


def test_verify_reports_broken_harness_as_not_run(tmp_path):
    root = copy_release(NEWEST, tmp_path)
    for path in next_releases.find_files_matching(root, "packed_logprobs"):
        next_releases.replace_pattern(root, path, "packed_logprobs", "all_logprobs")
    options = [*build_options(root), "--only=kimi-parsers"]
    run_cli("apply", *options)
    process = run_kpatch("verify", "--json", *options)
    (check,) = (
        check for check in json.loads(process.stdout)["checks"] if check["name"] == "kimi-replies"
    )
    assert (process.returncode, check["status"]) == (1, "not run")
    assert "kpatch's own harness" in check["detail"]
    assert "has no attribute 'new_logprobs'" in check["detail"]
    assert "No check failed" in process.stderr
