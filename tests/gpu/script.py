"""The output that the test checkpoint generates: the README's tool call, whose id has no index."""

SCRIPT_TOKENS = (
    *("<think>", "I", " need", " the", " weather", ".", "</think>"),
    *("<|tool_calls_section_begin|>", "<|tool_call_begin|>", "functions", ".get", "_weather"),
    *("<|tool_call_argument_begin|>", '{"', "city", '":', ' "', "Oslo", '"}'),
    *("<|tool_call_end|>", "<|tool_calls_section_end|>", "<|im_end|>"),
)
