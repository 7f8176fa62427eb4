"""Train the frozen scorer with `Trainer`, score rows, and threshold where the densities cross."""

import numpy as np
import transformers as hf
from networks import Scorer, load_encoder, train_model
from scipy.stats import gaussian_kde
from task import TASK, read_rows, write_rows

main_rows, extra_rows = read_rows("file"), read_rows("extra")
sample_size = min(1200, len(main_rows) // 2, len(extra_rows) // 2)
tokenizer, encoder = load_encoder(TASK["model"])


def create_examples(rows, score):
    return [{**tokenizer(row["explanation"]), "labels": score} for row in rows]


train_examples = create_examples(main_rows[:sample_size], 1.0) + create_examples(
    extra_rows[:sample_size], 0.0
)
collator = hf.DataCollatorWithPadding(tokenizer)
options = {"learning_rate": 1e-2, "per_device_eval_batch_size": 32}
trainer = train_model(Scorer(encoder), collator, train_examples, 32, 2, **options)
main_scores, extra_scores = (
    trainer.predict(create_examples(rows, 0.0)).predictions
    for rows in (main_rows[sample_size : 2 * sample_size], extra_rows[sample_size:])
)
grid = np.linspace(0, 1, 1024)
density_difference = gaussian_kde(main_scores, "silverman")(grid) - gaussian_kde(
    extra_scores[:sample_size], "silverman"
)(grid)
threshold = grid[density_difference.cumsum().argmin()]
write_rows(
    row
    for row, score in zip(extra_rows[sample_size:], extra_scores, strict=True)
    if score >= threshold
)
