"""distilabel, in batches of 16 that are sorted by length. It applies no filter."""

from distilabel.models import TransformersLLM
from distilabel.pipeline import Pipeline
from distilabel.steps import LoadDataFromDicts
from distilabel.steps.tasks import ChatGeneration
from task import TASK, WORK_DIRECTORY, write_measurements

BATCH_SIZE = 16


class BatchedLLM(TransformersLLM):
    """Enables batching. By default it generates one row at a time, which is an unfair baseline."""

    def load(self) -> None:
        super().load()
        self._pipeline._batch_size = BATCH_SIZE
        self._pipeline.tokenizer.padding_side = "left"


def main() -> None:
    greedy_options = {"do_sample": False, "repetition_penalty": 1.0}
    llm = BatchedLLM(
        model=TASK["model"],
        torch_dtype="float32",
        generation_kwargs=greedy_options | {"max_new_tokens": TASK["limit"]},
    )
    with Pipeline("baseline", cache_dir=WORK_DIRECTORY / "cache") as pipeline:
        rows = LoadDataFromDicts(data=[{"messages": chat} for chat in TASK["chats"]])
        rows >> ChatGeneration(llm=llm, input_batch_size=4 * BATCH_SIZE)
    output_rows = pipeline.run(use_cache=False)["default"]["train"]
    completions = {
        row["messages"][-1]["content"].partition("\n")[2]: row["generation"] for row in output_rows
    }
    write_measurements(texts=completions)


if __name__ == "__main__":
    main()
