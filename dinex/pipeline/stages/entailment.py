"""Stages that encode rows with a frozen entailment model, and then fit its linear heads.

The heads learn from gold explanations, so no training row needs a generated one. Only their two
weights are fitted to generated explanations, on the validation rows, which also calibrates them.
"""

import base64
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dinex.data.disk_backed import filter_items
from dinex.data.sampling import create_derangement, sample_rows, sample_training_rows
from dinex.data.schema import Row
from dinex.data.sentences import split_sentences
from dinex.errors import InputError
from dinex.models.config import PredictorConfig
from dinex.models.linear_heads import FloatArray, save_heads
from dinex.models.preprocessing.statements import TextPair, create_pairs, get_pair_index
from dinex.models.sources import ModelSource
from dinex.pipeline import keys
from dinex.pipeline.context import RunContext
from dinex.pipeline.map_stage import MapStage
from dinex.pipeline.stage import Stage
from dinex.pipeline.stages.predictor_inputs import NO_EXPLANATION_MESSAGE, PredictorInputs
from dinex.runtime.executors.base import ShardFunction
from dinex.runtime.executors.dispatch import Dispatcher
from dinex.runtime.resources import WorkerAllocation
from dinex.storage.shards import Shard, create_shards, iter_shard_results

SHARD_ROWS = 256
# The driver holds these rows' features. More rows add little to a linear head.
MAX_HEAD_ROWS = 5000
_MAX_SWAPPED_ROWS = 300
_VALIDATION_FILE = "validation-probabilities.json"
_GENERATED_VIEW = "validation explanation"


def create_head_stage(
    context: RunContext, inputs: PredictorInputs, source: ModelSource, *, is_checker: bool
) -> HeadFitStage:
    """Plan the heads of a predictor on `source`, or only those of a checker. They need these views:

    | View | Rows | Premise |
    | --- | --- | --- |
    | context | training | no explanation |
    | gold | explained training | the row's gold explanation |
    | swapped | explained training | another row's gold explanation |
    | validation context, validation explanation | validation | none, and what a prediction gets |
    """
    seed, max_rows = context.job.seed, max(MAX_HEAD_ROWS, len(inputs.task.labels))
    has_explanations = inputs.config.explanations != "none"
    rows_by_view: dict[str, Sequence[Row]] = {}
    if not is_checker:
        rows_by_view["context"] = sample_training_rows(inputs.rows["train"], max_rows, seed)
        rows_by_view["validation context"] = inputs.rows["validation"]
    if has_explanations:
        explained_rows = filter_items(inputs.rows["train"], lambda row: row.explanation)
        if not explained_rows:
            raise InputError(NO_EXPLANATION_MESSAGE)
        rows_by_view["gold"] = gold_rows = sample_training_rows(explained_rows, max_rows, seed)
        swap_seed = context.job.data.seed
        rows_by_view["swapped"] = sample_rows(gold_rows, _MAX_SWAPPED_ROWS, swap_seed)
    role = "checker" if is_checker else "predictor"
    stages = [FeatureStage(context, f"Encode the {role}'s rows", inputs, source, rows_by_view)]
    # A separate stage, so that jobs with different generators share the other views.
    if has_explanations and not is_checker:
        rows_by_view = {_GENERATED_VIEW: inputs.rows["validation"]}
        title = "Encode the validation explanations"
        stages.append(FeatureStage(context, title, inputs, source, rows_by_view))
    return HeadFitStage(context, stages, f"Train the {role}")


class FeatureStage(MapStage):
    """Encodes the rows of each view in `rows_by_view` with the entailment model `source`."""

    def __init__(
        self,
        context: RunContext,
        title: str,
        inputs: PredictorInputs,
        source: ModelSource,
        rows_by_view: Mapping[str, Sequence[Row]],
    ) -> None:
        self.inputs, self.source, self.rows_by_view = inputs, source, rows_by_view
        explain_stage = inputs.explain_stage if _GENERATED_VIEW in rows_by_view else None
        artifact = keys.get_features_artifact(
            context.store, source, inputs.config, explain_stage.artifact if explain_stage else None
        )
        row_count = max(map(len, rows_by_view.values()))
        dependencies = [explain_stage] if explain_stage else []
        super().__init__(context, title, f"{row_count:,} rows", artifact, dependencies)

    def validate_inputs(self) -> None:
        from dinex.pipeline.stages.preflight import check_entailment_model

        inputs = self.inputs
        check_entailment_model(self.source, inputs.task, inputs.config, list(inputs.rows.values()))

    def list_pretrained_models(self) -> Sequence[ModelSource]:
        return [self.source]

    def list_loaded_models(self) -> Sequence[tuple[ModelSource, str]]:
        return [(self.source, "fp32")]

    def iter_shards(self) -> Iterator[Shard]:
        for view in self.rows_by_view:
            yield from self._create_shards(view, self.rows_by_view[view])

    def iter_input_shards(self) -> Iterator[Shard]:
        for view in self.rows_by_view:
            yield from self._create_shards(view, self._iter_pairs(view))

    def create_worker_factory(self) -> _EncoderFactory:
        return _EncoderFactory(self.source, self.inputs.config)

    def load_features(self, view: str) -> list[FloatArray]:
        """Return a (pair, feature) array for each row of `view`."""
        names = (shard.name for shard in self._create_shards(view, self.rows_by_view[view]))
        return [
            np.array([np.frombuffer(base64.b64decode(vector), "<f2") for vector in vectors], "f4")
            for vectors in iter_shard_results(self.artifact, names)
        ]

    def _create_shards(self, view: str, items: Iterable[object]) -> Iterator[Shard]:
        identities: Iterable[object]
        if view == _GENERATED_VIEW and self.inputs.explain_stage:
            # The artifact's key identifies the generator, whose text may not exist yet.
            rows = map(Row.strip_annotations, self.rows_by_view[view])
            identities = ((self.inputs.task, row) for row in rows)
        else:
            identities = self._iter_pairs(view)
        return create_shards(items, SHARD_ROWS, identities)

    def _iter_pairs(self, view: str) -> Iterator[list[TextPair]]:
        task, rows = self.inputs.task, self.rows_by_view[view]
        if view == "gold":
            for row in rows:
                yield create_pairs(task, row, self._get_gold_text(row))
        elif view == "swapped":
            for row, index in zip(rows, create_derangement(len(rows), "relevance"), strict=True):
                pairs = create_pairs(task, row, self._get_gold_text(rows[index]))
                yield [pairs[get_pair_index(task, row, str(row.label))]]
        elif view == _GENERATED_VIEW:
            for row, explanations in self.inputs.iter_explained_rows("validation"):
                text = "".join(explanations.texts)
                yield create_pairs(task, row, text) if text else []
        else:
            yield from (create_pairs(task, row, None) for row in rows)

    def _get_gold_text(self, row: Row) -> str:
        """A prompted generator writes one sentence, so the heads learn from one too."""
        explain_stage = self.inputs.explain_stage
        if explain_stage and explain_stage.config.mode == "prompt":
            return split_sentences(row.explanation.strip())[0][0]
        return row.explanation


class HeadFitStage(Stage):
    """Fits the heads to the results of `feature_stages`, and saves them with their model."""

    def __init__(
        self, context: RunContext, feature_stages: Sequence[FeatureStage], title: str
    ) -> None:
        first_stage = feature_stages[0]
        self.inputs, self.source, task = (
            first_stage.inputs,
            first_stage.source,
            first_stage.inputs.task,
        )
        self._stages_by_view = {
            view: stage for stage in feature_stages for view in stage.rows_by_view
        }
        self._labels_by_view = {
            view: [
                task.get_candidates(row).index(str(row.label)) for row in stage.rows_by_view[view]
            ]
            for view, stage in self._stages_by_view.items()
        }
        artifact = keys.get_heads_artifact(
            context.store,
            [stage.artifact for stage in feature_stages],
            task,
            [shard.name for stage in feature_stages for shard in stage.iter_shards()],
            self._labels_by_view,
        )
        super().__init__(context, title, first_stage.size_description, artifact, feature_stages)

    def compute_artifact(self, dispatcher: Dispatcher) -> None:
        from dinex.training.entailment_heads import HeadFitter

        fitter = HeadFitter(self.inputs.task)
        load_features, labels = self._load_features, self._labels_by_view
        if "gold" in labels:
            gold_rows = self._stages_by_view["gold"].rows_by_view["gold"]
            fitter.fit_explanation_heads(gold_rows, load_features("gold"), load_features("swapped"))
        if "context" in labels:
            fitter.fit_context_head(load_features("context"), labels["context"])
            explanation_features = None
            if _GENERATED_VIEW in labels:
                explanation_features = load_features(_GENERATED_VIEW)
            probabilities = fitter.fit_weights(
                load_features("validation context"),
                explanation_features,
                labels["validation context"],
            )
            self.artifact.write_json(_VALIDATION_FILE, probabilities)
        with self.artifact.open_model_writer() as model_directory:
            self.source.copy_files(model_directory)
            save_heads(fitter.heads, model_directory)
        row_count = len(labels.get("context") or labels["gold"])
        self.artifact.mark_complete({"rows": row_count, "epochs": [], **fitter.summary})

    def load_validation_probabilities(self) -> list[dict[str, float]]:
        """Return the calibrated probabilities of each validation row."""
        task, rows = self.inputs.task, self.inputs.rows["validation"]
        return [
            dict(zip(task.get_candidates(row), values, strict=True))
            for row, values in zip(rows, self.artifact.read_json(_VALIDATION_FILE), strict=True)
        ]

    def _load_features(self, view: str) -> list[FloatArray]:
        return self._stages_by_view[view].load_features(view)


@dataclass(frozen=True)
class _EncoderFactory:
    source: ModelSource
    config: PredictorConfig

    def create_worker(self, allocation: WorkerAllocation) -> ShardFunction:
        from dinex.inference.entailment_model import PairEncoder

        encoder = PairEncoder(self.source.fetch_files(), self.config, allocation.device)

        def encode_items(items: Sequence[Any]) -> list[list[str]]:
            groups = [list(itertools.starmap(TextPair, pairs)) for pairs in items]
            return [
                [base64.b64encode(vector.astype("<f2").tobytes()).decode() for vector in features]
                for _, features in encoder.encode_groups(groups)
            ]

        return encode_items
