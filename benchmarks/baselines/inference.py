"""Load a model, run it on a file, and write the predictions."""

import time

from models import Explainer, Interpreter
from task import TASK, read_rows, write_measurements

model = {"predict": Explainer, "interpret": Interpreter}[TASK["kind"]](TASK["model"])
rows, start_time = read_rows("file"), time.time()
predictions = model(rows)
write_measurements(start_time=start_time, end_time=time.time(), predictions=predictions)
