"""The stage in which a teacher labels and explains rows. Its results are cached by row."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from dinex.annotation.config import TeacherConfig
from dinex.annotation.prompts import TeacherPrompts
from dinex.annotation.summary import AnnotatedRow, summarize_annotations
from dinex.annotation.teacher import Annotation, AnnotationRequest, Teacher
from dinex.data.disk_backed import DiskBackedList
from dinex.data.schema import Row, Task
from dinex.engines.base import create_chat_messages
from dinex.engines.failures import describe_generation_failure, has_generation_failed
from dinex.engines.usage import TokenUsage, UsageRecorder
from dinex.errors import RunError
from dinex.inference.review import CheckFunction, check_restatements
from dinex.models.config import PredictorConfig
from dinex.models.sources import ModelSource
from dinex.pipeline import keys
from dinex.pipeline.context import RunContext
from dinex.pipeline.row_cache import RowCache
from dinex.pipeline.stage import Stage
from dinex.pipeline.stages.defaults import resolve_entailment_precision
from dinex.pipeline.stages.language_model import LanguageModel, create_chat_model
from dinex.runtime.executors.base import ShardFunction
from dinex.runtime.executors.dispatch import Dispatcher
from dinex.runtime.memory_estimates import describe_inference_resources
from dinex.runtime.resources import WorkerAllocation
from dinex.storage.store import Artifact

_VALIDATED_ROW_COUNT = 200
_CHARACTERS_PER_TOKEN, _TOKENS_PER_MESSAGE = 4, 4


class AnnotateStage(Stage):
    """Gives each of `rows` a label if it has none, and an explanation if it is paired with True."""

    def __init__(self, context: RunContext, task: Task, rows: Sequence[tuple[Row, bool]]) -> None:
        job, self._task, self._rows = context.job, task, rows
        self.model = create_chat_model(context, job.teacher, "teacher")
        self.config = dataclasses.replace(job.teacher, model=self.model.config.model)
        """The job's section, with its default model."""
        descriptions = job.teacher.get_descriptions(task)
        self._prompts = TeacherPrompts(descriptions, job.teacher.instruction)
        self._checker = None
        # An NLI model knows nothing about a fixed label without heads that learned it.
        if job.check.model and task.has_choices:
            precision = resolve_entailment_precision(context, None)
            config = PredictorConfig("entailment", precision=precision)
            self._checker = _CheckerFactory(context.resolve_model(job.check.model), task, config)
        artifact = keys.get_annotations_artifact(
            context.store,
            self.model.key,
            self._prompts,
            max_new_tokens=job.teacher.max_new_tokens,
            attempt_count=job.teacher.attempts,
            checker=(self._checker.source, self._checker.config) if self._checker else None,
        )
        self._cache = RowCache(artifact, filter(None, (_create_request(*item) for item in rows)))
        self._new_row_count, self._usage = self._cache.count_pending(), TokenUsage()
        size = f"{self._new_row_count:,} new of {len(rows):,} rows"
        super().__init__(context, "Annotate", size, artifact)

    def is_cached(self) -> bool:
        return not self._cache.count_pending()

    def validate_inputs(self) -> None:
        requests = islice(self._iter_pending_requests(), _VALIDATED_ROW_COUNT)
        rows = [request.row for request in requests]
        self.model.validate_texts([" ".join(row.context) for row in rows])
        if checker := self._checker:
            from dinex.pipeline.stages.preflight import check_entailment_model

            all_rows = DiskBackedList(request.row for request in self._iter_pending_requests())
            check_entailment_model(checker.source, self._task, checker.config, [all_rows])

    def list_pretrained_models(self) -> Sequence[ModelSource]:
        return [source for source, _ in self._list_loaded_models()]

    def describe_resources(self) -> str:
        if not self.model.source:
            return self._estimate_requests()
        resources = self.context.job.resources
        use_gpu = self.context.cluster.hardware.device == "cuda"
        gpu_count = resources.tensor_parallel if use_gpu else 0
        return describe_inference_resources(self._list_loaded_models(), resources, gpu_count)

    def compute_artifact(self, dispatcher: Dispatcher) -> None:
        max_attempts, request = self.context.job.teacher.attempts, self.model.resource_request
        factory = _TeacherFactory(
            self.model, self.artifact, self._prompts, self._checker, max_attempts
        )
        if self._checker:
            request = dataclasses.replace(request, has_model=True)
        shards = self._cache.create_pending_shards(self.model.shard_rows)
        for name in dispatcher.map_shards(self.title, self.artifact, shards, factory, request):
            self._cache.load_shard(name)
            for values in self.artifact.read_json(name):
                self._usage += Annotation.from_dict(values).usage
        self._require_usable_completion()

    def iter_annotated_rows(self) -> Iterator[AnnotatedRow]:
        """Yield every row, in order. Its annotation is None if it needs none, or is pending."""
        for row, should_explain in self._rows:
            request = _create_request(row, should_explain)
            values = self._cache.get_result(request) if request else None
            yield row, Annotation.from_dict(values) if values else None

    def create_summary(self) -> dict[str, Any]:
        """Return the section of metrics.json. `usage` is that of this command, at an endpoint."""
        return {
            "model": self.model.config.model,
            **summarize_annotations(self.iter_annotated_rows()),
            "new": self._new_row_count,
            "usage": None if self.model.source else dataclasses.asdict(self._usage),
        }

    def _require_usable_completion(self) -> None:
        summary = summarize_annotations(self.iter_annotated_rows())
        written_count = summary["labels_written"] + summary["explanations_written"]
        if not has_generation_failed(written_count, summary["rejected"]):
            return
        details = (
            f"id {row.id!r}: {rejection.detail}"
            for row, annotation in self.iter_annotated_rows()
            if annotation
            for rejection in annotation.rejections
            if rejection.detail
        )
        cause = describe_generation_failure(summary["rejected"], "teacher", next(details, None))
        # Otherwise the same command would fail again once the endpoint is fixed.
        self._cache.discard_results()
        raise RunError(f"the teacher annotated none of {summary['requested']:,} rows: {cause}")

    def _list_loaded_models(self) -> list[tuple[ModelSource, str]]:
        checker_models = [(self._checker.source, "fp32")] if self._checker else []
        return [*self.model.loaded_models, *checker_models]

    def _iter_pending_requests(self) -> Iterator[AnnotationRequest]:
        return map(AnnotationRequest.from_dict, self._cache.iter_pending_items())

    def _estimate_requests(self) -> str:
        row_count, prompt_tokens = self._new_row_count, 0
        instruction = self._prompts.answer_instruction
        for request in self._iter_pending_requests():
            question = self._prompts.render_question(request.row)
            prompt_tokens += _estimate_tokens(create_chat_messages(question, instruction))
        # The first answer, its confirmation, and one request for each further attempt.
        max_factor = self.context.job.teacher.attempts + 1
        completion_tokens = row_count * self.model.config.max_new_tokens
        return (
            f"{row_count:,} requests, with about {prompt_tokens:,} prompt tokens and up to "
            f"{completion_tokens:,} completion tokens, excluding reasoning; at most {max_factor} "
            "times that if every row is retried"
        )


def _estimate_tokens(messages: Sequence[Mapping[str, str]]) -> int:
    character_count = sum(len(message["content"]) for message in messages)
    return character_count // _CHARACTERS_PER_TOKEN + _TOKENS_PER_MESSAGE * len(messages)


def _create_request(row: Row, should_explain: bool) -> AnnotationRequest | None:
    """Return what the teacher needs of `row`, or None if it is complete or has no text."""
    needs_explanation = should_explain and not row.explanation
    if (row.label is not None and not needs_explanation) or not any(row.fields.values()):
        return None
    anonymous_row = Row("", row.fields, row.choices, row.label, row.explanations[:1])
    return AnnotationRequest(anonymous_row, needs_explanation)


@dataclass(frozen=True)
class _CheckerFactory:
    source: ModelSource
    task: Task
    config: PredictorConfig

    def create_check(self, device: str) -> CheckFunction:
        from dinex.inference.zero_shot_check import ZeroShotChecker

        directory, name = self.source.fetch_files(), self.source.name
        return ZeroShotChecker(directory, name, self.task, self.config, device).check_explanations


@dataclass(frozen=True)
class _TeacherFactory:
    model: LanguageModel[TeacherConfig]
    artifact: Artifact
    prompts: TeacherPrompts
    checker: _CheckerFactory | None
    max_attempts: int

    def create_worker(self, allocation: WorkerAllocation) -> ShardFunction:
        recorder = UsageRecorder()
        check = self.checker.create_check(allocation.device) if self.checker else check_restatements
        teacher = Teacher(
            self.model.create_engine(allocation, self.artifact, recorder),
            recorder,
            self.prompts,
            check,
            self.model.config.max_new_tokens,
            self.max_attempts,
        )
        return lambda items: teacher(list(map(AnnotationRequest.from_dict, items)))
