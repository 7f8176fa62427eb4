"""The model that `dinex.load` returns."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

from dinex.data.parsing.reader import Reader
from dinex.data.sampling import iter_chunks
from dinex.data.schema import Row
from dinex.data.sources.files import resolve_input_files
from dinex.data.sources.in_memory import Data, is_data_frame, iter_records
from dinex.engines.saved_generator import select_engine
from dinex.hardware import Hardware
from dinex.inference.loading import (
    load_explainer,
    load_interpreter,
    load_label_predictor,
    load_reviewer,
)
from dinex.inference.output_rows import create_output_row
from dinex.inference.schema import (
    OUTPUT_COLUMNS,
    AnyPrediction,
    InferenceOptions,
    Interpretation,
    Prediction,
    create_column_mapping,
    get_supplied_explanations,
    parse_rows,
)
from dinex.models.config import WeightLayout
from dinex.models.model_directory import ModelDirectory, require_kind

CHUNK_ROWS = 256
RowsOrLocation = Sequence[Mapping[str, Any]] | str | os.PathLike[str]


class Model:
    """All networks of `model_directory`, loaded in this process.

    `engine` and `precision` apply to the generators, and `precision` defaults to the manifest's.
    `device` defaults to the detected one. `load_explainer` describes the two counts.
    """

    def __init__(
        self,
        model_directory: ModelDirectory,
        engine: str = "auto",
        precision: str | None = None,
        device: str | None = None,
        weight_layout: WeightLayout = WeightLayout.ANY,
        *,
        gpu_count: int = 1,
        worker_count: int = 1,
    ) -> None:
        self.manifest, self.hash = model_directory.manifest, model_directory.hash
        self.location, self.engine, self.precision = model_directory.location, engine, precision
        hardware = Hardware.detect_local(use_gpu=device != "cpu")
        engine_config = select_engine(model_directory, engine, precision, hardware)
        device = hardware.device
        self._reviewer = None
        if self.manifest.layers:
            self._interpreter = load_interpreter(model_directory, device, weight_layout)
        else:
            self._predictor = load_label_predictor(model_directory, device, weight_layout)
        if self.manifest.generator:
            self._explainer = explainer = load_explainer(
                model_directory,
                engine_config,
                device,
                weight_layout,
                gpu_count=gpu_count,
                worker_count=worker_count,
            )
            self._reviewer = load_reviewer(model_directory, explainer, device, self._predictor)

    @overload
    def predict(self, rows: RowsOrLocation, **options: bool) -> list[Prediction]: ...

    @overload
    def predict(self, rows: Data, **options: bool) -> Any: ...

    def predict(  # type: ignore[misc]
        self,
        rows: Data,
        *,
        show_input: bool = False,
        without_explanation: bool = False,
        use_explanation: bool = False,
    ) -> Any:
        """Return one prediction for each of `rows`, in order. Labels in `rows` are ignored.

        The result is a list, or for a DataFrame a DataFrame with its index.
        See `InferenceOptions` for the keyword parameters.
        """
        require_kind(self.manifest, "explain")
        options = InferenceOptions(show_input, without_explanation, use_explanation)
        return self._apply_to_data(rows, options)

    @overload
    def interpret(
        self, rows: RowsOrLocation, *, attention: bool = False
    ) -> list[Interpretation]: ...

    @overload
    def interpret(self, rows: Data, *, attention: bool = False) -> Any: ...

    def interpret(self, rows: Data, *, attention: bool = False) -> Any:
        """Return each row's label and layer weights. `attention` adds word-level attention."""
        require_kind(self.manifest, "interpret")
        return self._apply_to_data(rows, InferenceOptions(attention=attention))

    def _apply_to_data(self, data: Data, options: InferenceOptions) -> Any:
        rows: Iterable[Row]
        if isinstance(data, str | os.PathLike):
            columns = create_column_mapping(self.manifest)
            reader = Reader(columns, with_labels=False, keep_empty_text=True)
            rows = reader.read(*resolve_input_files(os.fspath(data)))
        else:
            rows = parse_rows(self.manifest, iter_records(data), keep_empty_text=True)
        output_rows = list(self.iter_output_rows(rows, options))
        if not is_data_frame(data):
            return output_rows
        import pandas

        frame: Any = data
        names = None if output_rows else list(OUTPUT_COLUMNS[self.manifest.kind])
        return pandas.DataFrame(output_rows, frame.index, names)

    def iter_output_rows(
        self, rows: Iterable[Row], options: InferenceOptions
    ) -> Iterator[AnyPrediction]:
        """Yield the output row for each of `rows`, computing `CHUNK_ROWS` at a time."""
        for chunk in iter_chunks(rows, CHUNK_ROWS):
            predictions: Sequence[AnyPrediction] = self.predict_batch(chunk, options)
            for row, prediction in zip(chunk, predictions, strict=True):
                yield create_output_row(row, prediction, self.manifest, self.hash, options)

    def predict_batch(
        self, rows: Sequence[Row], options: InferenceOptions
    ) -> list[Prediction] | list[Interpretation]:
        """Return the networks' output for `rows`, without the columns of `create_output_row`."""
        if self.manifest.layers:
            return self._interpreter(rows, options)
        explanation_sets = get_supplied_explanations(self.manifest, rows, options)
        can_retry = not explanation_sets
        if not explanation_sets:
            explanation_sets = self._explainer(rows)
        predictions = self._predictor(list(zip(rows, explanation_sets, strict=True)), options)
        if not self._reviewer:
            return predictions
        return self._reviewer(list(zip(rows, predictions, strict=True)), can_retry=can_retry)
