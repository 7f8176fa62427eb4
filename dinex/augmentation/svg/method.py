"""Structure Variety Generation: rewrite explanations by paraphrasing and back-translation."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dinex.augmentation.rewriter import Attempt, Candidate, RejectionReason
from dinex.augmentation.svg.config import Method, SvgConfig
from dinex.augmentation.svg.filters import get_rejection_reason, strip_preamble
from dinex.data.normalization import split_words
from dinex.data.schema import Completion
from dinex.data.sentences import join_sentences, split_sentences
from dinex.engines.base import Engine, Sampling
from dinex.engines.completions import FailedCompletion, FailureReason

# A longer sentence is not sent, so that one row cannot exhaust an engine's context or memory.
MAX_SENTENCE_CHARACTERS = 1000

# Scores (original, rewrite) pairs. Scores below the threshold argument need not be exact.
MeaningCheck = Callable[[Sequence[tuple[str, str]], float], list[float]]


class _Request(NamedTuple):
    sentence: str
    method: Method
    seed: int | None
    """None selects greedy decoding."""


@dataclass(frozen=True)
class SvgGenerator:
    """Rewrites each sentence with `engine`, and filters by rules and by `check_meaning`, if set."""

    engine: Engine
    config: SvgConfig
    """With its model resolved by `resolve_engine_config`."""
    check_meaning: MeaningCheck | None

    def __call__(self, attempts: Sequence[Attempt]) -> list[Candidate]:
        """Return one candidate per attempt. Identical sentence requests are generated once."""
        request_groups, separator_groups = [], []
        for attempt in attempts:
            sentences, separators = split_sentences(attempt.text)
            request_groups.append(
                [self._create_request(attempt, sentence) for sentence in sentences]
            )
            separator_groups.append(separators)
        distinct_requests = list(dict.fromkeys(itertools.chain.from_iterable(request_groups)))
        candidates = self._filter_by_meaning(self._rewrite_sentences(distinct_requests))
        return [
            _join_candidates(requests, [candidates[request] for request in requests], separators)
            for requests, separators in zip(request_groups, separator_groups, strict=True)
        ]

    def _create_request(self, attempt: Attempt, sentence: str) -> _Request:
        methods = self.config.get_methods()
        is_sampled = attempt.index >= len(methods)
        return _Request(
            sentence, methods[attempt.seed % len(methods)], attempt.seed if is_sampled else None
        )

    def _rewrite_sentences(self, requests: Sequence[_Request]) -> dict[_Request, Candidate]:
        candidates, groups = {}, defaultdict(list)
        for request in requests:
            if len(request.sentence) > MAX_SENTENCE_CHARACTERS:
                candidates[request] = Candidate("", RejectionReason.TOO_LONG)
            elif not any(map(str.isalpha, request.sentence)) or not split_words(request.sentence):
                candidates[request] = Candidate(request.sentence, RejectionReason.UNCHANGED)
            else:
                groups[request.method, request.seed is None].append(request)
        for group in groups.values():
            for request, completion in zip(group, self._apply_instructions(group), strict=True):
                if isinstance(completion, FailedCompletion):
                    candidates[request] = Candidate("", completion.reason, detail=completion.detail)
                else:
                    candidates[request] = Candidate(
                        completion.text, get_rejection_reason(request.sentence, completion)
                    )
        return candidates

    def _apply_instructions(self, requests: Sequence[_Request]) -> list[Completion]:
        """Apply each instruction in turn. `requests` share one method and decoding mode."""
        config = self.config
        completions = [Completion(request.sentence) for request in requests]
        for instruction in config.prompts.get_instructions(requests[0].method):
            active_indices = [
                index
                for index, completion in enumerate(completions)
                if completion.text and not completion.truncated
            ]
            texts = [completions[index].text for index in active_indices]
            seeds = [seed for index in active_indices if (seed := requests[index].seed) is not None]
            sampling = Sampling(config.temperature, seeds) if seeds else None
            outputs = self.engine.generate(texts, config.max_new_tokens, instruction, sampling)
            for index, text, completion in zip(active_indices, texts, outputs, strict=True):
                completions[index] = dataclasses.replace(
                    completion, text=strip_preamble(completion.text, text)
                )
        return completions

    def _filter_by_meaning(
        self, candidates: dict[_Request, Candidate]
    ) -> dict[_Request, Candidate]:
        if self.check_meaning:
            threshold = self.config.meaning.threshold
            passed_requests = [
                request for request in candidates if candidates[request].reason is None
            ]
            pairs = [(request.sentence, candidates[request].text) for request in passed_requests]
            scores = self.check_meaning(pairs, threshold)
            for request, score in zip(passed_requests, scores, strict=True):
                reason = None if score >= threshold else RejectionReason.MEANING
                candidates[request] = dataclasses.replace(
                    candidates[request], reason=reason, score=score
                )
        return candidates


def _join_candidates(
    requests: Sequence[_Request], parts: Sequence[Candidate], separators: list[str]
) -> Candidate:
    """Join the candidates `parts`, one per sentence of `requests`, into the text's candidate.

    A sentence whose rewrite was filtered keeps its original text, so none is omitted or altered in
    meaning. If the engine or provider rejected a sentence, the complete text is rejected, so that
    the failure is reported.
    """
    for part in parts:
        if isinstance(part.reason, FailureReason):
            return dataclasses.replace(part, instruction=requests[0].method)
    if accepted_parts := [part for part in parts if part.reason is None]:
        texts = [
            request.sentence if part.reason else part.text
            for request, part in zip(requests, parts, strict=True)
        ]
        reason = None
    else:
        texts = [part.text for part in parts]
        reasons = (part.reason for part in parts if part.reason != RejectionReason.UNCHANGED)
        reason = next(reasons, RejectionReason.UNCHANGED)
    scored_parts = accepted_parts or parts
    score = min((part.score for part in scored_parts if part.score is not None), default=None)
    return Candidate(join_sentences(texts, separators), reason, score, requests[0].method)
