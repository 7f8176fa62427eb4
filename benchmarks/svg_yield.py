"""Count the rewrites that SVG keeps of 120 model-written explanations with names and numbers.

python benchmarks/svg_yield.py [KEY=VALUE ...]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from dinex.data.formats.writers import write_rows


def main() -> None:
    texts = Path(__file__).with_name("named_facts.txt").read_text(encoding="utf-8").splitlines()
    with tempfile.TemporaryDirectory() as directory:
        write_rows(({"explanation": text} for text in texts), Path(directory, "facts.jsonl"))
        command = ["dinex", "augment", "facts.jsonl", "--method", "svg", "--output", "added.jsonl"]
        subprocess.run([sys.executable, "-m", *command, *sys.argv[1:]], cwd=directory, check=True)
        print(Path(directory, "added.jsonl").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
