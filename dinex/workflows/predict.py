"""The commands `predict` and `interpret`: one output row for each row of a file."""

import logging
from collections.abc import Sequence

from dinex.data.disk_backed import DiskBackedList
from dinex.data.parsing.reader import Reader
from dinex.data.splits import DataConfig, get_split_files
from dinex.inference.input_columns import add_input_columns
from dinex.inference.input_counts import InputCounts
from dinex.inference.schema import OUTPUT_COLUMNS, create_column_mapping
from dinex.models.model_directory import require_kind
from dinex.pipeline.stages.batch_inference import InferenceRequest
from dinex.workflows.base import run_workflow
from dinex.workflows.inference import InferenceWorkflow, create_job_for_output, open_model_directory
from dinex.workflows.output_layout import Output
from dinex.workflows.outputs import publish_table

log = logging.getLogger(__name__)

_COMMANDS = {"explain": "predict", "interpret": "interpret"}


def predict_file(
    request: InferenceRequest,
    data: DataConfig,
    output: str,
    overrides: Sequence[str] = (),
    address: str | None = None,
) -> None:
    """Write the table `output` from the rows of `data.train`. `overrides` are KEY=VALUE."""
    log.info("%s", run_workflow(PredictWorkflow(request, data, output, overrides), address=address))


class PredictWorkflow(InferenceWorkflow):
    """The workflow of `predict_file`, which describes the parameters."""

    def __init__(
        self, request: InferenceRequest, data: DataConfig, output: str, overrides: Sequence[str]
    ) -> None:
        job = create_job_for_output(output, overrides)
        table = Output.from_table(output, _COMMANDS[request.kind])
        model = open_model_directory(request.model)
        require_kind(model.manifest, request.kind)
        super().__init__(job, table, request, model, data)
        reader = Reader(
            create_column_mapping(model.manifest, data.columns),
            with_labels=False,
            options=data.get_read_options("train"),
            keep_empty_text=True,
            keep_all_columns=True,
        )
        # All rows are read first, so that an invalid one is found before any work.
        self._entries = DiskBackedList(reader.iter_entries(*get_split_files(data, "train")))
        self._set_rows(DiskBackedList(entry.row for entry in self._entries), reader)

    def publish_results(self) -> str:
        counts = InputCounts()
        output_rows = counts.count_predictions(self._stage.iter_predictions())
        input_rows = (entry.unmapped_columns for entry in self._entries)
        records = map(add_input_columns, output_rows, input_rows, strict=True)
        publish_table(self.output, records, OUTPUT_COLUMNS[self._request.kind])
        for notice in counts.format_notices():
            log.warning("%s", notice)
        return f"Wrote {len(self._rows)} rows to {self.output.location}"
