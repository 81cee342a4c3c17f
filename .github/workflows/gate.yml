name: gate

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tox:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - {environment: lint, python: "3.11"}
          - {environment: gate, python: "3.11"}
          - {environment: gate, python: "3.13"}
    env:
      # torch's CPU build, which is gigabytes smaller.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            constraints.txt
      - run: pip install tox
      - run: tox -e ${{ matrix.environment }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && matrix.environment == 'gate' }}
        with:
          name: reports-${{ matrix.python }}
          path: |
            reports/gate
            reports/coverage
