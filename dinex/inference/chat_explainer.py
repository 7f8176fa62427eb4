"""Generate a batch's explanations by prompting a chat model."""

import threading
from collections.abc import Sequence

from dinex.data.schema import Completion, ExplanationSet, Row
from dinex.engines.base import Engine, Instruction
from dinex.engines.completions import FailedCompletion, FailureReason
from dinex.models.config import FewShotPrompt, GeneratorConfig
from dinex.models.preprocessing.copy_detection import CopyDetector
from dinex.models.preprocessing.few_shot import render_chat_prompt
from dinex.models.preprocessing.prompts import render_truncated_prompts
from dinex.models.preprocessing.tokenizer import Tokenizer


class ChatExplainer:
    """Prompts `engine` with `prompts`, one for each attempt. An endpoint has no `tokenizer`.

    A rejected prompt gets an empty explanation, as does one whose completion quotes a
    demonstration.
    """

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer | None,
        config: GeneratorConfig,
        prompts: Sequence[FewShotPrompt],
    ) -> None:
        self._engine, self._tokenizer, self._config = engine, tokenizer, config
        self._prompts, self._copy_detectors = prompts, list(map(CopyDetector, prompts))
        self._lock = threading.Lock()
        self.attempt_count = len(prompts)

    def __call__(self, rows: Sequence[Row]) -> list[ExplanationSet]:
        """Return one explanation for each of `rows`, generated without a label."""
        return self._generate_explanations([(row, None) for row in rows], 0)

    def explain_labels(self, items: Sequence[tuple[Row, str]], attempt: int) -> list[Completion]:
        """Implement `Explainer.explain_labels`."""
        explanation_sets = self._generate_explanations(items, attempt - 1)
        return [explanation_set.explanations[0] for explanation_set in explanation_sets]

    def prefill_prompts(self) -> None:
        """Make a local engine cache each prompt's demonstrations, which takes seconds on a CPU."""
        for prompt in self._prompts:
            self._engine.generate(["."], 1, Instruction(prompt.instruction, prompt.demonstrations))

    def _generate_explanations(
        self, items: Sequence[tuple[Row, str | None]], prompt_index: int
    ) -> list[ExplanationSet]:
        config, prompt = self._config, self._prompts[prompt_index]
        instruction = Instruction(prompt.instruction, prompt.demonstrations)
        requests = [(row, label, config.prompt) for row, label in items]
        with self._lock:
            if self._tokenizer:
                texts = render_truncated_prompts(
                    requests, self._tokenizer, config.max_input_tokens, render_chat_prompt
                )
            else:
                texts = [(render_chat_prompt(*request), False) for request in requests]
            unique_texts = list(dict.fromkeys(text for text, _ in texts))
            results = self._engine.generate(unique_texts, config.max_new_tokens, instruction)
        completions = dict(zip(unique_texts, results, strict=True))
        explanation_sets = []
        for text, is_truncated in texts:
            completion = completions[text]
            if isinstance(completion, FailedCompletion):
                is_truncated |= completion.reason == FailureReason.PROMPT_TOO_LONG
            is_copy = self._copy_detectors[prompt_index].is_copy(completion.text, text)
            # A new object, since a failure's detail is a provider's message that may quote one too.
            explanation = Completion("" if is_copy else completion.text, completion.truncated)
            explanation_sets.append(ExplanationSet((explanation,), is_truncated))
        return explanation_sets
