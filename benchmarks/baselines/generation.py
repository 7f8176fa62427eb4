"""`generate`, in batches of 32 that are sorted by length."""

import time

from networks import generate_texts, load_generator
from task import TASK, write_measurements

tokenizer_and_model = load_generator(TASK["model"])
generate_texts(*tokenizer_and_model, TASK["prompts"][:2], 4)
start_time = time.time()
texts = generate_texts(*tokenizer_and_model, TASK["prompts"], TASK["limit"], sort_by_length=True)
write_measurements(start_time=start_time, end_time=time.time(), texts=texts)
