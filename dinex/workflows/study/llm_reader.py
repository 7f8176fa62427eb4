"""A language model answers test rows, with each variant's explanations and with none."""

from collections.abc import Sequence
from typing import Any

from dinex.config.study import ReaderConfig
from dinex.evaluation.comparison import Scores, build_comparison_table
from dinex.evaluation.llm_reader import (
    READER_COMPLETION_TOKENS,
    create_reader_prompt,
    parse_reader_answer,
)
from dinex.hashing import compute_hash
from dinex.pipeline.context import RunContext
from dinex.pipeline.stages.completions import CompletionStage
from dinex.workflows.study.trials import Trial, group_failed_ids, select_explaining_trials

NO_EXPLANATION = "(no explanation)"


class ReaderStage(CompletionStage):
    """Asks about the rows of `trial`. `condition` is its variant's name, or `NO_EXPLANATION`."""

    def __init__(
        self, context: RunContext, config: ReaderConfig, trial: Trial, condition: str
    ) -> None:
        self._trial, self._max_rows = trial, config.rows
        self.job_name, self.condition = trial.job_variant.name, condition
        super().__init__(
            context,
            f"{self.job_name}: Have the reader answer with {condition}",
            min(config.rows, len(trial.test_rows)),
            [trial.plan.predict_stage],
            section="reader",
            config=config,
            default_max_new_tokens=READER_COMPLETION_TOKENS,
        )

    def list_prompts(self) -> list[str]:
        task, prompts = self._trial.plan.splits.task, []
        for row, explanation in self._trial.sample_explanations(self._max_rows):
            shown_explanation = None if self.condition == NO_EXPLANATION else explanation
            prompts.append(create_reader_prompt(row, task.get_candidates(row), shown_explanation))
        return prompts

    def score_answers(self) -> tuple[Scores, dict[str, Any]]:
        """Return which rows the reader got right, and the metrics of its failures."""
        rows = [row for row, _ in self._trial.sample_explanations(self._max_rows)]
        completions = map(self.load_completions().__getitem__, self.list_prompts())
        row_completions = list(zip(rows, completions, strict=True))
        task = self._trial.plan.splits.task
        labels = [
            parse_reader_answer(completion.text, task.get_candidates(row))
            for row, completion in row_completions
        ]
        is_correct = [label == row.label for row, label in zip(rows, labels, strict=True)]
        details = {
            "model": self.model.config.model,
            "unreadable": labels.count(None),
            "failed_ids": group_failed_ids(row_completions),
        }
        return Scores([is_correct], compute_hash(rows)), details


def create_reader_stages(
    context: RunContext, config: ReaderConfig, trials: Sequence[Trial]
) -> list[ReaderStage]:
    """Return a stage for each job and each of `config.variants`, and each job's baseline."""
    conditions: dict[tuple[str, str], Trial] = {}
    for variant in config.variants:
        for trial in select_explaining_trials(trials, variant, "reader.variants"):
            conditions.setdefault((trial.job_variant.name, NO_EXPLANATION), trial)
            conditions[trial.job_variant.name, variant] = trial
    return [
        ReaderStage(context, config, trial, condition)
        for (_, condition), trial in conditions.items()
    ]


def compute_reader_metrics(stages: Sequence[ReaderStage]) -> list[dict[str, Any]]:
    """Return one line for each of `stages`, compared with its job's baseline."""
    results = {(stage.job_name, stage.condition): stage.score_answers() for stage in stages}
    scores = {key: stage_scores for key, (stage_scores, _) in results.items()}
    lines = build_comparison_table(scores, [NO_EXPLANATION], [])
    return [line | details for line, (_, details) in zip(lines, results.values(), strict=True)]
