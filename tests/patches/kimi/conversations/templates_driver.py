"""Render chats synchronously and asynchronously. This module runs in the server's process."""

from vllm.renderers.params import ChatParams


async def render_cases(served, cases):
    renderer = served.core.llm.renderer
    tokenizer = renderer.tokenizer
    added_tokens = {index: token for token, index in tokenizer.get_added_vocab().items()}

    def describe_prompt(rendered):
        token_ids = rendered[1][0]["prompt_token_ids"]
        return {
            "text": served.core.decode(token_ids),
            "control_tokens": [added_tokens[i] for i in token_ids if i in added_tokens],
        }

    results = []
    for case in cases:
        messages, template = case["messages"], case["chat_template"]
        params = ChatParams(template, "string", chat_template_kwargs={"tokenize": False})
        stock_text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
        results.append(
            {
                "stock_text": stock_text,
                "sync": describe_prompt(renderer.render_chat([messages], params)),
                "async": describe_prompt(await renderer.render_chat_async([messages], params)),
            }
        )
    return results
