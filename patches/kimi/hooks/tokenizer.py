"""The hooks in vLLM's tokenizer and detokenizer."""

from kpatch.api.hooks import (
    Decorate,
    Hook,
    Prepend,
    Replace,
    Shape,
    Wrap,
)

from .targets import (
    CHAT_PARAMS,
    DETOKENIZER,
    DETOKENIZER_FACTORY,
    DETOKENIZER_PARAMETERS,
    PROMPT_EXTRAS,
    RENDER_CHAT,
    UNTIL_0_31,
    UNTIL_0_34,
)

_ID_ARRAYS_MODULE = "kimi.runtime.tokenizer.id_arrays as kimi_id_arrays"

PARSER_HOOKS = (
    Hook(
        "stops-after-reasoning",
        why="A stop string that matches in the reasoning ends the response before its content.",
        remove_when="vLLM matches stop strings only after the reasoning.",
        runtime="kimi.runtime.serving.stop_strings as kimi_stop_strings",
        shapes=(
            Shape(
                DETOKENIZER_FACTORY,
                Decorate("kimi_stop_strings.wrap_detokenizer_factory"),
                takes=DETOKENIZER_PARAMETERS,
            ),
        ),
    ),
    Hook(
        "text-in-place",
        why="The detokenizer copies the entire output text for each token.",
        remove_when="vLLM's detokenizer stores the output text as a list of segments.",
        runtime="kimi.runtime.tokenizer.text as kimi_output_text",
        speed_only=True,
        shapes=(
            Shape(
                f"{DETOKENIZER}:BaseIncrementalDetokenizer.update",
                Replace(
                    "self.output_text += self.decode_next(new_token_id)",
                    "kimi_output_text.append_text(self, self.decode_next(new_token_id))",
                ),
            ),
        ),
    ),
)
"""The hooks of kimi-parsers."""

TOKENIZER_HOOKS = (
    Hook(
        "quick-prompts",
        why="This function creates every tokenizer copy, so it adds the fast paths to Kimi's.",
        remove_when="Kimi provides a fast tokenizer.",
        runtime="kimi.runtime.tokenizer.hooks as kimi_tokenizer",
        speed_only=True,
        shapes=(
            Shape(
                "tokenizers.hf:get_cached_tokenizer",
                Decorate("kimi_tokenizer.wrap_tokenizer_factory"),
                takes=("tokenizer: HfTokenizer",),
            ),
        ),
    ),
    Hook(
        "quick-replies",
        why="vLLM's slow detokenizer decodes a window of tokens twice for each new one.",
        remove_when="Kimi provides a fast tokenizer.",
        runtime="kimi.runtime.tokenizer.detokenizer as kimi_detokenizer",
        speed_only=True,
        shapes=(
            Shape(
                DETOKENIZER_FACTORY,
                Decorate("kimi_detokenizer.wrap_detokenizer_factory"),
                takes=DETOKENIZER_PARAMETERS,
            ),
        ),
    ),
    Hook(
        "remember-segments",
        why="K3's encoder tokenizes segments, and may cache them only if it has the `cache_salt`.",
        remove_when="vLLM caches tokenized text.",
        runtime="kimi.runtime.tokenizer.segments as kimi_segments",
        speed_only=True,
        shapes=(
            Shape(
                RENDER_CHAT,
                Prepend(
                    "chat_params = kimi_segments.add_salt_argument(\n"
                    "    self, chat_params, prompt_extras\n)"
                ),
                takes=(CHAT_PARAMS, PROMPT_EXTRAS),
            ),
        ),
    ),
    Hook(
        "fast-id-validation",
        why="vLLM compares every token id of the prompt twice, as a Python object.",
        remove_when="vLLM keeps the prompt's token ids in an array.",
        runtime=_ID_ARRAYS_MODULE,
        speed_only=True,
        shapes=(
            Shape(
                "renderers.base:BaseRenderer.validate_token_ids",
                Replace(
                    "max_input_id = max(token_ids)",
                    "id_range = kimi_id_arrays.get_id_range(token_ids)",
                ),
                Replace("min_input_id = min(token_ids)", "min_input_id, max_input_id = id_range"),
            ),
            Shape(RENDER_CHAT, UNTIL_0_31),
        ),
    ),
    Hook(
        "fast-id-packing",
        why="vLLM packs the prompt's token ids for the engine with CPython's slowest conversion.",
        remove_when="vLLM keeps the prompt's token ids in an array.",
        runtime=_ID_ARRAYS_MODULE,
        speed_only=True,
        shapes=(
            Shape(
                "v1.engine.core_client:_with_packed_prompt",
                Replace(
                    'packed = np.frombuffer(array("i", request.prompt_token_ids), dtype=np.int32)',
                    """
                    packed = np.frombuffer(
                        kimi_id_arrays.pack_ids(request.prompt_token_ids), dtype=np.int32
                    )
                    """,
                ),
            ),
            Shape(RENDER_CHAT, UNTIL_0_34),
            Shape(RENDER_CHAT, UNTIL_0_31),
        ),
    ),
    *(
        Hook(
            f"remember-{kind}",
            why="A prompt may be cached for the next turn only if its `cache_salt` is known.",
            remove_when="vLLM caches tokenized text.",
            runtime="kimi.runtime.tokenizer.cache_salt as kimi_cache_salt",
            speed_only=True,
            shapes=(
                Shape(
                    target,
                    Wrap(
                        "self.tokenize_prompts_async",
                        """
                        kimi_cache_salt.wrap_tokenize_prompts(
                            {}, self, prompt_extras
                        )
                        """,
                    ),
                    takes=(PROMPT_EXTRAS,),
                ),
            ),
        )
        for kind, target in (
            ("chats", RENDER_CHAT),
            ("completions", "renderers.base:BaseRenderer.render_cmpl_async"),
        )
    ),
)
"""The hooks of kimi-tokenizer."""
