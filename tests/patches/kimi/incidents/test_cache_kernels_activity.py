"""Test that cache-kernels is inactive where vLLM does not call the ops that it replaces."""

import pytest

from tests.patches.kimi.incidents.test_repairs import SCRIPT

K2, K3 = "KimiK25ForConditionalGeneration", "KimiK3ForConditionalGeneration"
UNSPLIT = {"splitting_ops": []}
SPLIT = {"splitting_ops": ["vllm::unified_mla_kv_cache_update"]}
FIRST_RELEASES = {"fuse_rope": (0, 22), "on CUDA": (0, 27)}


@pytest.mark.parametrize(
    ("architecture", "cuda", "fuses_rope", "compilation_fields", "expected"),
    [
        (K2, "13.0", False, UNSPLIT, None),
        (K2, None, True, UNSPLIT, "fuse_rope"),
        (K2, "13.0", True, {**SPLIT, "use_inductor_graph_partition": True}, "fuse_rope"),
        (K2, None, True, {**SPLIT, "use_inductor_graph_partition": False}, None),
        (K2, None, True, {**UNSPLIT, "mode": 0}, None),
        (K3, "13.0", False, SPLIT, "on CUDA"),
        (K3, None, True, UNSPLIT, None),
    ],
)
def test_inactive_reason(server, architecture, cuda, fuses_rope, compilation_fields, expected):
    reason = server.run_in_server(
        SCRIPT,
        "get_cache_kernels_reason",
        architecture=architecture,
        cuda=cuda,
        fuses_rope=fuses_rope,
        compilation_fields=compilation_fields,
    )
    if expected and server.version >= FIRST_RELEASES[expected]:
        assert expected in reason
    else:
        assert reason == ""
