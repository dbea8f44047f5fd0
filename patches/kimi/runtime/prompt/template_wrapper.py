"""Render a chat template with a Python function, inside transformers' `apply_chat_template`."""

from collections.abc import Callable

import jinja2
from transformers.utils import chat_template_utils


def build_wrapper_template(source: str, render: Callable[..., str]) -> str:
    """Return a template whose output is `render(context, *kpatch_arguments)`.

    `context` has the environment and the variables that transformers builds. `source` follows in a
    branch that never runs, because transformers searches a template for names and tags.
    """
    name = f"kpatch{render.__name__}"
    wrapper = "{{ " + name + "(*kpatch_arguments) }}{% if false %}" + source + "{% endif %}"
    # transformers passes only JSON values as variables, but caches each compiled template.
    chat_template_utils._compile_jinja_template(wrapper).globals[name] = jinja2.pass_context(render)
    return wrapper
