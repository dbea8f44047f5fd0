import tracemalloc
from types import SimpleNamespace

from kpatch.patches.kimi.runtime.tokenizer.text import append_text


def test_does_not_copy_long_output():
    tracemalloc.start()
    detokenizer = SimpleNamespace(output_text="word " * 200_000)
    for iteration in range(100):
        if iteration == 90:  # the interpreter has specialised the code by then
            tracemalloc.reset_peak()
        append_text(detokenizer, "more")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert detokenizer.output_text == "word " * 200_000 + "more" * 100
    assert peak_bytes < 1_500_000


def test_does_not_modify_referenced_text():
    detokenizer = SimpleNamespace(output_text="".join(["so ", "far"]))
    previous_text = detokenizer.output_text
    append_text(detokenizer, " 🙂")
    assert (previous_text, detokenizer.output_text) == ("so far", "so far 🙂")
