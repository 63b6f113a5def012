# Calls the same commands as .ci/run. This workflow has not yet run on GitHub.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        target: [lint, docs, test-lowest, test]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # some tests install the last release from git
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }}

  batch-systems:
    name: .ci/run
    runs-on: ubuntu-latest
    timeout-minutes: 90
    container:
      image: python:3.11-bookworm
      options: --privileged --init # the test site makes namespaces
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: git config --global --add safe.directory '*'
      - run: bash .ci/run
