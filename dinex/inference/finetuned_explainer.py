"""Generate a batch's explanations with fine-tuned generators, which are T5 or chat models."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from dinex.data.schema import Completion, ExplanationSet, Row, Task
from dinex.engines.base import Engine
from dinex.engines.config import EngineConfig
from dinex.engines.factory import create_engine
from dinex.models.config import GeneratorConfig, WeightLayout
from dinex.models.preprocessing.prompts import (
    get_generator_labels,
    render_retry_prompt,
    render_truncated_prompts,
)
from dinex.models.preprocessing.tokenizer import Tokenizer


class FinetunedExplainer:
    """Runs a model's generators. `model_directories` is keyed by generator name."""

    def __init__(
        self,
        model_directories: Mapping[str, Path],
        task: Task,
        config: GeneratorConfig,
        engine_config: EngineConfig,
        device: str,
        weight_layout: WeightLayout = WeightLayout.ANY,
    ) -> None:
        paths = [model_directories[name] for name in get_generator_labels(task, config)]
        self._engines = [
            create_engine(path, engine_config, device, weight_layout=weight_layout)
            for path in paths
        ]
        self._tokenizer = Tokenizer(paths[0])
        self._config = config
        # An engine keeps decoding state, so calls from different threads are serialized.
        self._engine_lock = threading.Lock()
        self._prompt_labels = task.labels if config.layout == "shared" else (None,)
        # The other layouts have already explained the predicted label.
        self.attempt_count = 2 if config.layout == "single" else 1

    def __call__(self, rows: Sequence[Row]) -> list[ExplanationSet]:
        """Return each row's explanations: one per label, or one if the layout is `single`."""
        config, prompts_per_row = self._config, len(self._prompt_labels)
        requests = [(row, label, config.prompt) for row in rows for label in self._prompt_labels]
        prompts = render_truncated_prompts(requests, self._tokenizer, config.max_input_tokens)
        unique_prompts = list(dict.fromkeys(text for text, _ in prompts))
        completion_maps = []
        with self._engine_lock:
            for engine in self._engines:
                completions = self._generate_completions(engine, unique_prompts)
                completion_maps.append(dict(zip(unique_prompts, completions, strict=True)))
        explanation_sets = []
        for start in range(0, len(prompts), prompts_per_row):
            row_prompts = prompts[start : start + prompts_per_row]
            explanations = tuple(
                completion_map[text]
                for completion_map in completion_maps
                for text, _ in row_prompts
            )
            prompt_truncated = any(is_truncated for _, is_truncated in row_prompts)
            explanation_sets.append(ExplanationSet(explanations, prompt_truncated))
        return explanation_sets

    def explain_labels(self, items: Sequence[tuple[Row, str]], attempt: int) -> list[Completion]:
        """Implement `Explainer.explain_labels`."""
        config = self._config
        requests = [(row, label, config.prompt) for row, label in items]
        with self._engine_lock:
            prompts = render_truncated_prompts(
                requests, self._tokenizer, config.max_input_tokens, render_retry_prompt
            )
            return self._generate_completions(self._engines[0], [text for text, _ in prompts])

    def _generate_completions(self, engine: Engine, prompts: Sequence[str]) -> list[Completion]:
        """A failed prompt gets an empty explanation."""
        results = engine.generate(prompts, self._config.max_new_tokens)
        return [Completion(result.text, result.truncated) for result in results]
