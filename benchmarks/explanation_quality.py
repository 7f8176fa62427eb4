"""Summarize the model-labelled verdicts in explanation_labels.json, as docs/results.md gives them.

Each public dataset has 100 test rows from `explanations.py`. A row without an explanation has no
verdict, and counts against the fraction that is true and relevant.
"""

import json
from collections import Counter
from pathlib import Path

LABELS_PATH = Path(__file__).with_name("explanation_labels.json")


def main() -> None:
    for dataset, rows in json.loads(LABELS_PATH.read_text(encoding="utf-8"))["datasets"].items():
        verdicts = Counter(row["verdict"] or "withheld" for row in rows)
        supports_count = sum(row["explanation_check"] == "supports" for row in rows)
        missed_count = verdicts["contradicts"] + verdicts["restates"]
        print(
            f"{dataset}: {verdicts['good']} of {len(rows)} are true and relevant; {missed_count} "
            f"of {supports_count} marked supports contradict or restate; {dict(verdicts)}"
        )


if __name__ == "__main__":
    main()
