"""Property test: the output of `kpatch diff` can be applied as a patch."""

import tempfile
from pathlib import Path

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kpatch.diffs.file_diffs import build_file_diffs
from kpatch.discovery.diff_patch import load_diff
from kpatch.discovery.directory_scan import PatchSource
from kpatch.planning.planner import make_plan
from kpatch.planning.sources import InMemorySources

LINES = st.sampled_from(["\n", " \n", "--\n", "++ a\n", "é\n"]) | st.integers(0, 30).map(
    "{}\n".format
)
TEXTS = st.builds(
    lambda lines, end: ("".join(lines) + end).encode(),
    st.lists(LINES, max_size=30),
    st.sampled_from(["", "end"]),
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(TEXTS, TEXTS, TEXTS, TEXTS, st.booleans())
def test_generated_diff_round_trips_or_drifts(top, old, new, bottom, has_hashes):
    old, new = top + old + bottom, top + new + bottom
    assume(old != new)
    header, index, body = build_file_diffs({"vllm/f.txt": (old, new)})[0].text.split(b"\n", 2)
    index = index + b"\n" if has_hashes else b""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "fix.patch")
        path.write_bytes(header + b"\n" + index + body)
        patch = load_diff(PatchSource("fix", path), allow_partial=False)
    before, after = (
        make_plan([patch], InMemorySources({"vllm/f.txt": data})) for data in (old, new)
    )
    states = before.results["fix"].status, after.results["fix"].status
    assert states[0] in ("pending", "drift")
    assert states == ("pending", "upstream") or not has_hashes
    if states[0] == "pending":
        assert before.changes["vllm/f.txt"].planned_content == new
