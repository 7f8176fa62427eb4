"""Measure how the time and driver memory of `dinex augment` grow with ten times the rows."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

WORDS = (
    "river stone bread cloud engine garden letter mirror window horse winter market doctor "
    "bridge forest candle ladder pocket island ticket is has needs makes holds finds the a of in"
).split()
OFF_TOPIC_WORDS = "acid planet energy magnet cell fossil orbit heat light mass".split()


def write_corpus(path: Path, row_count: int, off_topic_fraction: float) -> Path:
    """Write random sentences, of which `off_topic_fraction` also draw from OFF_TOPIC_WORDS."""
    random_generator = random.Random(path.name)
    with path.open("w") as file:
        for index in range(row_count):
            words = WORDS
            if random_generator.random() < off_topic_fraction:
                words = WORDS + OFF_TOPIC_WORDS * 3
            text, explanation = (" ".join(random_generator.choices(words, k=14)) for _ in range(2))
            row = {"id": index, "text": text, "label": "ab"[index % 2], "explanation": explanation}
            file.write(json.dumps(row) + "\n")
    return path


def create_tiny_scorer(directory: Path) -> Path:
    from transformers import AutoTokenizer, BertConfig, BertModel

    dimensions = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(**dimensions, intermediate_size=32)).save_pretrained(directory)
    AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").save_pretrained(
        directory
    )
    return directory


def measure_command(*arguments: object) -> tuple[float, float]:
    """Return the command's duration in seconds, and the driver's peak resident megabytes."""
    start_time, peak_bytes = time.perf_counter(), 0
    command = [sys.executable, "-m", "dinex", *map(str, arguments)]
    driver = psutil.Popen(command, stdout=sys.stderr)
    while driver.poll() is None:
        peak_bytes = max(peak_bytes, driver.memory_info().rss)
        time.sleep(0.05)
    if driver.returncode:
        raise subprocess.CalledProcessError(driver.returncode, command)
    return time.perf_counter() - start_time, peak_bytes / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="of the smaller corpus")
    parser.add_argument("--only", choices=["eda", "sss"])
    options = parser.parse_args()
    for method in [options.only] if options.only else ["eda", "sss"]:
        measurements = []
        for row_count in (options.rows, 10 * options.rows):
            with tempfile.TemporaryDirectory() as temporary_directory:
                directory = Path(temporary_directory)
                arguments = [
                    write_corpus(directory / "main.jsonl", row_count, 0),
                    f"store={directory}/store",
                ]
                if method == "sss":
                    arguments += [
                        "--extra",
                        write_corpus(directory / "extra.jsonl", row_count, 0.7),
                    ]
                    arguments += [f"model={create_tiny_scorer(directory / 'scorer')}"]
                output = directory / "out.parquet"
                measurements.append(
                    measure_command("augment", *arguments, "--method", method, "--output", output)
                )
            seconds, megabytes = measurements[-1]
            print(f"{method}, {row_count:,} rows: {seconds:.0f} s, {megabytes:.0f} MB")
        time_ratio, memory_ratio = (
            large / small for small, large in zip(*measurements, strict=True)
        )
        print(f"{method}: time grew {time_ratio:.1f}x, and memory {memory_ratio:.2f}x", flush=True)


if __name__ == "__main__":
    main()
