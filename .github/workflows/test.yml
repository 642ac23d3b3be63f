# Checked with actionlint, but never run.
name: test
on:
  push: {branches: [main]}
  pull_request:
permissions: {contents: read}
concurrency: {group: "${{ github.ref }}", cancel-in-progress: true}
jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.13", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0} # the first release's model is read from its commit
      - uses: actions/setup-python@v5
        with: {python-version: "${{ matrix.python }}", cache: pip}
      - if: runner.os == 'Windows' # its runners have no OpenGL
        uses: pyvista/setup-headless-display-action@v4
      - run: python -m venv .venv # or the script would choose its Python
      - run: python scripts/test
