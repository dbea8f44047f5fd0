"""A harness that runs vLLM's real app, renderer, handlers and detokenizer on a fake engine core.

`verify`, the tests and the benchmarks all use it to serve Kimi. It needs no GPU, weights or socket.
It runs in vLLM's interpreter, on a stock or a patched tree, and is not installed into vLLM.
"""
