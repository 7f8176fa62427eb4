"""`dinex augment`, end to end, against a common implementation of each method."""

import shutil
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path

from harness import (
    BenchmarkContext,
    BenchmarkResult,
    describe_agreement,
    fetch_model,
    read_jsonl,
    sample_explanations,
    time_dinex_command,
)
from timing import Timing

from dinex.augmentation.baselines.cr import CrConfig
from dinex.augmentation.baselines.wordnet import find_wordnet_directory
from dinex.augmentation.sss import SssConfig
from dinex.augmentation.svg.config import SvgConfig
from dinex.data.sentences import split_sentences
from dinex.engines.base import create_chat_messages
from dinex.engines.config import CPU_MODEL

ROW_COUNTS = {
    "eda": (100, 20_000),
    "rep": (100, 20_000),
    "cr": (20, 1000),
    "sss": (100, 1200),
    "svg": (8, 64),
}
BASELINE_NAMES = {
    "eda": "nlpaug",
    "rep": "NLTK",
    "cr": "plain loop",
    "sss": "Trainer",
    "svg": "distilabel",
}
SVG_OVERRIDES = [f"model={CPU_MODEL}", "methods=[paraphrase]"]


def benchmark_augmentation(method: str, context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    for row_count in context.select_cases(*ROW_COUNTS[method]):
        directory, note = context.create_directory(), ""
        if method == "sss":
            input_path = context.write_input(
                sample_explanations("esnli", context.root, row_count, "speed")
            )
            extra_path = context.write_input(
                sample_corpus(context, 3 * row_count, ("comve", "obqa", "ecqa"))
            )
            timing = time_augment_command(method, input_path, directory, "--extra", extra_path)
            baseline_timing = context.time_baseline(
                "sss", file=input_path, extra=extra_path, model=fetch_model(SssConfig.model)
            )
        elif method == "svg":
            rows = sample_corpus(context, row_count)
            timing = time_augment_command(
                method, context.write_input(rows), directory, *SVG_OVERRIDES
            )
            baseline_timing, note = _compare_with_distilabel(
                context, [row["explanation"] for row in rows], directory
            )
        else:
            input_path = context.write_input(sample_corpus(context, row_count))
            resources = {}
            if method == "cr":
                resources["model"] = fetch_model(CrConfig.model)
            elif method == "rep":
                resources["wordnet"] = _copy_wordnet(context)
            timing = time_augment_command(method, input_path, directory)
            baseline_timing = context.time_baseline(method, file=input_path, **resources)
        case = f"{row_count:,} explanations"
        yield BenchmarkResult(
            f"augment {method}",
            "command",
            case,
            timing,
            BASELINE_NAMES[method],
            baseline_timing,
            note,
        )


def sample_corpus(
    context: BenchmarkContext, row_count: int, dataset_names: tuple = ("esnli", "comve", "obqa")
) -> list[dict]:
    """Sample single-sentence explanations, so that SVG and its baseline send identical prompts."""
    samples = zip_longest(
        *(sample_explanations(name, context.root, row_count, "speed") for name in dataset_names)
    )
    rows = filter(None, chain.from_iterable(samples))
    return [row for row in rows if len(split_sentences(row["explanation"])[0]) == 1][:row_count]


def time_augment_command(
    method: str, input_path: Path, directory: Path, *overrides: object
) -> Timing:
    path_overrides = ["--output", directory / "out.jsonl", f"store={directory}/store"]
    return time_dinex_command(
        "augment", input_path, "--method", method, *path_overrides, "ratio=null", *overrides
    )


def _copy_wordnet(context: BenchmarkContext) -> Path:
    """Copy the WordNet directory, because NLTK does not follow symbolic links."""
    return Path(
        shutil.copytree(find_wordnet_directory(None), context.create_directory() / "wordnet")
    )


def _compare_with_distilabel(
    context: BenchmarkContext, texts: list[str], directory: Path
) -> tuple[Timing, str]:
    config = SvgConfig()
    chats = [
        create_chat_messages(text, config.prompts.paraphrase) for text in sorted(texts, key=len)
    ]
    max_new_tokens = config.max_new_tokens
    baseline_timing = context.time_baseline(
        "svg", model=fetch_model(CPU_MODEL), chats=chats, limit=max_new_tokens
    )
    output_rows = read_jsonl(directory / "out.jsonl") + read_jsonl(
        directory / "out.jsonl.report/rejected.jsonl"
    )
    rewrites = {row["source_explanation"]: row["explanation"] for row in output_rows}
    compared_texts = (
        [rewrites_by_text[text].strip() for text in texts]
        for rewrites_by_text in (rewrites, baseline_timing.measurements["texts"])
    )
    return baseline_timing, describe_agreement(*compared_texts, "text")
