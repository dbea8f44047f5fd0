"""Determine which scale rules a vLLM installation uses for its cache formats.

vLLM changed these rules in its compiled kernels without changing the Python code. The wrappers'
signatures give an approximate age, and the version of a final release gives an exact one. If
neither is conclusive, or they disagree, the rule is None and vLLM's kernel writes that format.
"""

import re

_POW2_DS_MLA_SINCE = (0, 31)
_MXFP8_SINCE = (0, 33)


def infer_scale_rules(
    version: str, *, has_grouped_op: bool, has_skip_scale: bool
) -> dict[str, bool | None]:
    """Return, for each format whose scale rule changed, whether this vLLM uses the newer rule.

    vLLM added the grouped op before both changes, and `skip_scale` between them.
    """
    match = re.fullmatch(r"(\d+)\.(\d+)\.\d+(\.post\d+)?(\+.*)?", version)
    release = (int(match[1]), int(match[2])) if match else None

    def has_rule(first_release: tuple[int, int], from_source: bool | None) -> bool | None:
        candidates = {from_source, release >= first_release if release else None} - {None}
        return candidates.pop() if len(candidates) == 1 else None

    predates_both = not has_grouped_op and not has_skip_scale
    return {
        "fp8_ds_mla": has_rule(
            _POW2_DS_MLA_SINCE, False if predates_both else has_skip_scale or None
        ),
        "mxfp8": has_rule(_MXFP8_SINCE, False if predates_both else None),
    }
