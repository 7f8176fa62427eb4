"""Progress bars on standard error."""

import os
import sys
from typing import Any

from tqdm.auto import tqdm

_LOG_INTERVAL_SECONDS = 30


def create_progress_bar(title: str, unit: str, total: int | None = None) -> tqdm[Any]:
    """Create a bar labelled `title` that counts up to `total` items, each called a `unit`.

    The bar is cleared when it closes, since the caller logs a line on completion.
    """
    log_interval = float(os.environ.get("TQDM_MININTERVAL", _LOG_INTERVAL_SECONDS))
    interval = 0.1 if sys.stderr.isatty() else log_interval
    return tqdm(
        desc=title, unit=f" {unit}", total=total, mininterval=interval, miniters=1, leave=False
    )


class DelayedProgressBar(tqdm):  # type: ignore[type-arg]
    """A bar that appears after 2 s, since most downloads are immediate cache hits."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(delay=2, leave=False)
        super().__init__(*args, **kwargs)

    def display(self, *args: Any, **kwargs: Any) -> None:
        # tqdm ignores `delay` when a bar's description is changed.
        if self.format_dict["elapsed"] >= self.delay:
            super().display(*args, **kwargs)
