"""nlpaug's swaps and deletions. It has no random insertion."""

from nlpaug.augmenter.word import RandomWordAug
from nlpaug.flow import Sequential
from task import read_rows, write_rows

augmenter = Sequential([RandomWordAug(action, aug_p=0.15) for action in ("swap", "delete")])
write_rows(
    row | {"explanation": augmenter.augment(row["explanation"])[0]} for row in read_rows("file")
)
