"""Let the event loop serve other clients between the steps that read a long conversation."""

import asyncio

# Each step takes about 10 microseconds per message.
_MIN_MESSAGE_COUNT = 500
# A streamed token needs several iterations of the event loop, and `sleep(0)` allows only one.
_YIELD_SECONDS = 0.001


async def yield_if_long(messages: object) -> None:
    if isinstance(messages, list) and len(messages) >= _MIN_MESSAGE_COUNT:
        await asyncio.sleep(_YIELD_SECONDS)
