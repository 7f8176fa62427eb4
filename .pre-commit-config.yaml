# The checks of `make lint`, run with the tools that `make install` puts in .venv.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check .
        language: system
        pass_filenames: false
        always_run: true
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --check .
        language: system
        pass_filenames: false
        always_run: true
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        pass_filenames: false
        always_run: true
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports
        language: system
        pass_filenames: false
        always_run: true
