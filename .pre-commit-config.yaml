# The same checks as CI, with the same versions: those that make installs into .venv.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        types_or: [python, jupyter, toml]
        pass_filenames: false
