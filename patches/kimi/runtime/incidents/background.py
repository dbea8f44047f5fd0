"""A bounded queue of tasks that run on one thread, so that no request waits for them."""

import logging
import queue
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)


class BackgroundQueue:
    """Runs tasks in order. `loss_message` starts the warning about a task that fails."""

    def __init__(self, name: str, max_size: int, loss_message: str) -> None:
        self._queue = queue.Queue[Callable[[], None]](max_size)
        self._loss_message = loss_message
        self._last_reason = ""
        threading.Thread(target=self._run_tasks, name=name, daemon=True).start()

    def submit_task(self, task: Callable[[], None], overflow_reason: str) -> bool:
        """Queue `task`. If the queue is full, log `overflow_reason` and return False."""
        try:
            self._queue.put_nowait(task)
        except queue.Full:
            self._log_loss(overflow_reason)
            return False
        return True

    def wait_until_idle(self) -> None:
        self._queue.join()

    def _run_tasks(self) -> None:
        while True:
            try:
                self._queue.get()()
            except Exception as error:
                self._log_loss(str(error))
            self._queue.task_done()

    def _log_loss(self, reason: str) -> None:
        """Log `reason`, unless it is the same as the previous one."""
        if reason != self._last_reason:
            self._last_reason = reason
            logger.warning("kpatch: %s: %s.", self._loss_message, reason)
