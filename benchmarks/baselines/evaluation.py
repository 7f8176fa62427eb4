"""Accuracy, overlap, the three interventions and a cross-fitted simulator. It writes no report."""

import sacrebleu
import transformers as hf
from models import Explainer
from networks import BpPredictor, create_bp_input, load_encoder, train_model
from task import TASK, read_rows, write_measurements

model, rows = Explainer(TASK["model"]), read_rows("file")
predictions = model(rows)
labels, texts = (
    [prediction[key] for prediction in predictions] for key in ("label", "explanation")
)
contexts, empty_context = [[row["premise"], row["hypothesis"]] for row in rows], ["", ""]
references = [[row["explanation"] for row in rows]]
metrics = {
    "accuracy": sum(row["label"] == label for row, label in zip(rows, labels, strict=True))
    / len(rows),
    "bleu": sacrebleu.corpus_bleu(texts, references).score,
    "chrf": sacrebleu.corpus_chrf(texts, references).score,
    "erased": model.predict_labels(contexts, [""] * len(rows)),
    "swapped": model.predict_labels(contexts, texts[1:] + texts[:1]),
    "alone": model.predict_labels([empty_context] * len(rows), texts),
}


def create_fold_examples(fold):
    return [
        create_bp_input(tokenizer, *view) | {"labels": model.labels.index(labels[index])}
        for index in range(fold, len(rows), 2)
        for view in (
            (contexts[index], texts[index]),
            (contexts[index], ""),
            (empty_context, texts[index]),
        )
    ]


for fold in (0, 1):
    tokenizer, encoder = load_encoder(TASK["simulator"])
    collator = hf.DataCollatorWithPadding(tokenizer)
    trainer = train_model(
        BpPredictor(encoder, len(model.labels)),
        collator,
        create_fold_examples(fold),
        16,
        learning_rate=1e-4,
    )
    outputs = trainer.predict(create_fold_examples(1 - fold))
    metrics[f"simulated {fold}"] = (outputs.predictions.argmax(1) == outputs.label_ids).tolist()
write_measurements(labels=labels, metrics=metrics)
