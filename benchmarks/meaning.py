"""Rewrite real explanations with SVG, and print each rewrite with and without its filters.

A separate judge must label whether each rewrite preserves the meaning.
"""

import json
import sys
import time

from harness import create_argument_parser, sample_explanations

from dinex.augmentation.rewriter import Rewriter
from dinex.augmentation.svg.config import MeaningConfig, SvgConfig
from dinex.augmentation.svg.filters import strip_preamble
from dinex.augmentation.svg.method import SvgGenerator
from dinex.data.sentences import join_sentences, split_sentences
from dinex.engines.config import EngineConfig, resolve_engine_config
from dinex.engines.factory import create_engine
from dinex.hardware import Hardware
from dinex.inference.entailment import EntailmentScorer
from dinex.models.sources import ModelSource

ROW_COUNTS = {"esnli": 150, "comve": 150, "obqa": 150, "ecqa": 50}


class RecordingEngine:
    """Wraps an engine and records its completions, which the filters would otherwise discard."""

    def __init__(self, engine):
        self.engine, self.completions = engine, {}

    def generate(self, texts, *options):
        completions = self.engine.generate(texts, *options)
        self.completions.update(zip(texts, completions, strict=True))
        return completions

    def get_unfiltered_rewrite(self, text: str, step_count: int) -> str:
        """Return `text` after `step_count` recorded rewriting steps, with no filter applied."""
        sentences, separators = split_sentences(text)
        for _ in range(step_count):
            sentences = [
                strip_preamble(self.completions[sentence].text, sentence)
                if sentence in self.completions
                else sentence
                for sentence in sentences
            ]
        return join_sentences(sentences, separators)


def main() -> None:
    parser = create_argument_parser(__doc__.splitlines()[0])
    parser.add_argument("--model", help="by default SVG's own")
    parser.add_argument("--method", default="paraphrase")
    parser.add_argument("--checker", default=MeaningConfig().model)
    parser.add_argument("--seed", default="held out", help="the threshold was set on 'meaning'")
    options = parser.parse_args()
    hardware = Hardware.detect_local()
    requested_config = SvgConfig(model=options.model, methods=(options.method,))
    config = resolve_engine_config(
        requested_config, Hardware.detect_local(), "augment.svg", ModelSource.from_name
    )
    rewriter_source, checker_source = (
        ModelSource.from_name(name) for name in (config.model, options.checker)
    )
    engine = RecordingEngine(
        create_engine(rewriter_source.fetch_files(), EngineConfig(), hardware.device)
    )
    score_entailment = EntailmentScorer(
        checker_source.fetch_files(), hardware.device, checker_source.name
    ).score_bidirectionally
    rows = [
        row
        for name, row_count in ROW_COUNTS.items()
        for row in sample_explanations(name, options.root, row_count, options.seed)
    ]

    start_time = time.perf_counter()
    candidates = Rewriter(SvgGenerator(engine, config, score_entailment), 1, 1, 0)(
        [row["explanation"] for row in rows]
    )
    seconds = time.perf_counter() - start_time
    step_count = len(config.prompts.get_instructions(options.method))
    for row, (candidate,) in zip(rows, candidates, strict=True):
        filter_result = {
            "kept": None if candidate.reason else candidate.text,
            "reason": candidate.reason,
        }
        print(
            json.dumps(
                row
                | {"unfiltered": engine.get_unfiltered_rewrite(row["explanation"], step_count)}
                | filter_result
            )
        )
    accepted_count = sum(candidate.reason is None for (candidate,) in candidates)
    print(
        f"{accepted_count} of {len(rows)} accepted, {accepted_count / seconds:.2f} a second",
        file=sys.stderr,
    )


if __name__ == "__main__":
    main()
