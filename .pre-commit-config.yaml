# These use the tools of the active environment, so they agree with scripts/test and need no network.
repos:
  - repo: local
    hooks:
      - {id: ruff-check, name: ruff check, entry: ruff check --fix, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: ruff format, language: system, types: [python]}
      - {id: ty, name: ty, entry: ty check, language: system, types: [python], pass_filenames: false}
