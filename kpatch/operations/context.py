"""The inputs and callbacks that every operation on an install receives."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kpatch.discovery.catalog import Catalog
from kpatch.discovery.selection import Selection
from kpatch.environment.architectures import Architectures
from kpatch.environment.target import Target
from kpatch.native.source_options import SourceOptions
from kpatch.planning.status import InstallStatus, compute_install_status
from kpatch.store.install import Install
from kpatch.store.lock import lock_directory

MessageCallback = Callable[[str], None]


class OperationContext(NamedTuple):
    target: Target
    read_catalog: Callable[[], Catalog]
    """Returns the cached catalog.

    Call it first under the lock, because the previous lock holder may have added a patch.
    """
    selection: Selection
    architectures: Architectures
    progress: MessageCallback
    """Called with a message when a slow step starts."""
    warn: MessageCallback
    """Called immediately for each warning, so that a later error cannot hide it."""
    source_options: SourceOptions = SourceOptions()

    @property
    def catalog(self) -> Catalog:
        return self.read_catalog()

    @contextmanager
    def open_install(self, *, exclusive: bool = False) -> Iterator[Install]:
        """Lock the install and yield its current state.

        No other kpatch process can then modify it.
        """
        with lock_directory(
            self.target.package_directory, exclusive=exclusive, on_wait=self.report_lock_wait
        ):
            yield Install(self.target)

    def report_lock_wait(self) -> None:
        self.progress("Waiting for another kpatch to finish with this install")

    def compute_status(
        self,
        install: Install,
        *,
        remove: Collection[str] = (),
        force: bool = False,
        replan: bool = False,
        use_plan_cache: bool = False,
    ) -> InstallStatus:
        return compute_install_status(
            install,
            self.catalog,
            self.selection,
            self.architectures,
            self.source_options,
            remove=remove,
            force=force,
            replan=replan,
            use_plan_cache=use_plan_cache,
        )

    def report_warnings(self, warnings: Collection[str]) -> None:
        for text in warnings:
            self.warn(text)
