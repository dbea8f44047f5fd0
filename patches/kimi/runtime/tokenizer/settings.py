"""Read the two environment variables of the kimi-tokenizer patch."""

import logging
import os

from kpatch.env_flags import is_env_enabled

logger = logging.getLogger(__name__)

ENABLE_VARIABLE = "KPATCH_TOKENIZER"
CACHE_SIZE_VARIABLE = "KPATCH_TOKENIZER_CACHE_MB"
DEFAULT_CACHE_MB = 512


def is_enabled() -> bool:
    return is_env_enabled(ENABLE_VARIABLE, default=True)


def get_cache_bytes() -> int:
    value = os.environ.get(CACHE_SIZE_VARIABLE, "").strip()
    try:
        megabytes = float(value or DEFAULT_CACHE_MB)
        if megabytes >= 0:
            return int(megabytes * 1_000_000)
    except (ValueError, OverflowError):
        pass
    logger.warning(
        "kimi-tokenizer: %s=%r is not a valid size, so the cache uses %d MB. Set it to a number of "
        "megabytes, or to 0 to disable the cache.",
        CACHE_SIZE_VARIABLE,
        value,
        DEFAULT_CACHE_MB,
    )
    return DEFAULT_CACHE_MB * 1_000_000
