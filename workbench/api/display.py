"""How a run, a diff or a comparison shows itself in a notebook."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from workbench.views.subjects import Subject
    from workbench.views.widget import Workbench


class Displayed(abc.ABC):
    @abc.abstractmethod
    def show(self) -> Workbench: ...

    def _repr_html_(self) -> str:
        from workbench.views.summary import summary_html

        return summary_html(cast("Subject", self))

    def _ipython_display_(self) -> None:
        self.show()._ipython_display_()
