"""Compare a student's prediction time with its teacher's, with loading excluded.

python benchmarks/student.py TEACHER_MODEL STUDENT_MODEL ROWS.jsonl [--rows 48]
"""

import argparse
import json
import time
from pathlib import Path

import dinex


def measure_seconds_per_row(location: str, rows: list[dict[str, object]]) -> float:
    model = dinex.load(location)
    model.predict(rows[:1])
    start_time = time.perf_counter()
    model.predict(rows[1:])
    return (time.perf_counter() - start_time) / len(rows[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("teacher", "student", "file"):
        parser.add_argument(name)
    parser.add_argument("--rows", type=int, default=48)
    arguments = parser.parse_args()
    lines = Path(arguments.file).read_text(encoding="utf-8").splitlines()
    rows = list(map(json.loads, lines[: arguments.rows + 1]))
    student = measure_seconds_per_row(arguments.student, rows)
    teacher = measure_seconds_per_row(arguments.teacher, rows)
    print(
        f"Seconds per row: teacher {teacher:.2f}, student {student:.2f}: {teacher / student:.1f}x"
    )


if __name__ == "__main__":
    main()
