"""A language model compares two variants' explanations of the same rows."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from dinex.config.study import JudgeConfig
from dinex.errors import InputError
from dinex.evaluation.human_annotation import unblind_annotations
from dinex.evaluation.llm_judge import (
    JUDGE_COMPLETION_TOKENS,
    VERDICTS,
    PairwiseComparison,
    collect_verdicts,
    compute_agreement,
)
from dinex.evaluation.verdict_parsing import Verdict
from dinex.pipeline.context import RunContext
from dinex.pipeline.stages.completions import CompletionStage
from dinex.workflows.study.trials import Trial, group_failed_ids, select_explaining_trials


class JudgeStage(CompletionStage):
    """Judges the explanations of the trial `candidate` against those of `baseline`."""

    def __init__(
        self, context: RunContext, config: JudgeConfig, candidate: Trial, baseline: Trial
    ) -> None:
        if candidate.test_rows != baseline.test_rows:
            raise InputError(
                f"judge.pairs: {candidate.directory} and {baseline.directory} differ in rows"
            )
        self._candidate, self._baseline, self._max_rows = candidate, baseline, config.rows
        job_name, variant = candidate.job_variant.name, candidate.job_variant.variant
        super().__init__(
            context,
            f"{job_name}: Judge {variant} against {baseline.job_variant.variant}",
            min(config.rows, len(candidate.test_rows)),
            [candidate.plan.predict_stage, baseline.plan.predict_stage],
            section="judge",
            config=config,
            default_max_new_tokens=JUDGE_COMPLETION_TOKENS,
        )

    def list_comparisons(self, max_rows: int) -> list[PairwiseComparison]:
        """Return a sample of `max_rows` rows, less those that either trial could not read."""
        pairs = zip(
            self._candidate.sample_explanations(max_rows),
            self._baseline.sample_explanations(max_rows),
            strict=True,
        )
        return [
            PairwiseComparison(row, candidate_text, baseline_text)
            for (row, candidate_text), (_, baseline_text) in pairs
            if candidate_text is not None and baseline_text is not None
        ]

    def list_prompts(self) -> list[str]:
        comparisons = self.list_comparisons(self._max_rows)
        return [prompt for comparison in comparisons for prompt in comparison.create_prompts()]

    def compute_metrics(self, annotations: Sequence[tuple[str, Verdict]]) -> dict[str, Any]:
        """`annotations` are people's verdicts, each with the id of its comparison."""
        comparisons, completions = self.list_comparisons(self._max_rows), self.load_completions()
        texts = {prompt: completion.text for prompt, completion in completions.items()}
        verdicts, counts = collect_verdicts(comparisons, texts)
        row_completions = (
            (comparison.row, completions[prompt])
            for comparison in comparisons
            for prompt in comparison.create_prompts()
        )
        human_verdicts = list(unblind_annotations(comparisons, annotations))
        human_counts = Counter(verdict for _, verdict in human_verdicts)
        verdict_pairs = [
            (human_verdict, model_verdict)
            for index, human_verdict in human_verdicts
            if (model_verdict := verdicts[index])
        ]
        return {
            "job": self._candidate.job_variant.name,
            "variant": self._candidate.job_variant.variant,
            "against": self._baseline.job_variant.variant,
            "model": self.model.config.model,
            **counts,
            "failed_ids": group_failed_ids(row_completions),
            "people": {name: human_counts[name] for name in VERDICTS} if human_verdicts else None,
            "with_people": compute_agreement(verdict_pairs) if verdict_pairs else None,
        }


def create_judge_stages(
    context: RunContext, config: JudgeConfig, trials: Sequence[Trial]
) -> list[JudgeStage]:
    """Return a stage for each of `config.pairs` and each job that has both variants."""
    return [
        JudgeStage(context, config, candidate, baseline)
        for candidate_variant, baseline_variant in config.pairs
        for candidate in select_explaining_trials(trials, candidate_variant, "judge.pairs")
        for baseline in select_explaining_trials(trials, baseline_variant, "judge.pairs")
        if candidate.job_variant.name == baseline.job_variant.name
    ]
