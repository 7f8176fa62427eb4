"""Count the rows that a model could not read completely, and describe them to the user."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from dinex.inference.schema import AnyPrediction


@dataclass
class InputCounts:
    """How many predictions there were, and how many had unreadable or truncated input."""

    row_count: int = 0
    unreadable_count: int = 0
    truncated_count: int = 0

    def count_predictions(self, predictions: Iterable[AnyPrediction]) -> Iterator[AnyPrediction]:
        """Yield `predictions` unchanged, and add each to the counts."""
        for prediction in predictions:
            self.row_count += 1
            self.unreadable_count += prediction["input_unreadable"]
            self.truncated_count += prediction["input_truncated"]
            yield prediction

    def format_notices(self) -> list[str]:
        """Return one sentence for each count that is not zero."""
        notices = []
        if self.unreadable_count:
            notices.append(
                f"{self.unreadable_count:,} of {self.row_count:,} rows are unreadable and have no "
                "label: their text is empty or mostly unknown tokens (see unreadable_reason)"
            )
        if self.truncated_count:
            notices.append(
                f"{self.truncated_count:,} of {self.row_count:,} rows were truncated to "
                "max_input_tokens, so the model did not read all of their text "
                "(see input_truncated)"
            )
        return notices
