"""A masked language model replaces masked tokens, in length-sorted batches of 32."""

import torch
import transformers as hf
from task import TASK, read_rows, write_rows

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = hf.AutoTokenizer.from_pretrained(TASK["model"])
model = hf.AutoModelForMaskedLM.from_pretrained(TASK["model"], dtype=torch.float32).to(device)
rows, texts = sorted(read_rows("file"), key=lambda row: len(row["explanation"])), []
for start in range(0, len(rows), 32):
    batch = [row["explanation"] for row in rows[start : start + 32]]
    inputs = tokenizer(batch, padding=True, return_special_tokens_mask=True, return_tensors="pt")
    ids, attention_mask, special_tokens_mask = (
        inputs[key].to(device) for key in ("input_ids", "attention_mask", "special_tokens_mask")
    )
    is_masked = (torch.rand(ids.shape, device=device) < 0.3) & (special_tokens_mask == 0)
    with torch.inference_mode():
        logits = model(ids.masked_fill(is_masked, tokenizer.mask_token_id), attention_mask).logits[
            is_masked
        ]
    best_ids, second_best_ids = logits.topk(2).indices.T
    ids[is_masked] = best_ids.where(best_ids != ids[is_masked], second_best_ids)
    texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
write_rows(row | {"explanation": text} for row, text in zip(rows, texts, strict=True))
