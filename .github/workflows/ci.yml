name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    # Debian 12 has the LLVM that the lint expects, and the packages for Arm and soft-RoCE.
    # The tests of several hosts make network namespaces.
    container:
      image: debian:12
      options: --init --privileged --shm-size 2g
    steps:
      # Without git, the next step would unpack an archive, and the tests of the package need a clone.
      - run: apt-get update -qq && apt-get install -y -qq --no-install-recommends ca-certificates git
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - run: chown -R root .
      - run: .ci/run

  macos:
    runs-on: macos-26
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - run: xcodebuild -downloadComponent MetalToolchain
      - run: make demo
      - run: sudo ifconfig lo0 alias 127.0.0.2 && sudo ifconfig lo0 alias 127.0.0.3
      - run: make test-all

  # Apple's compiler takes every kernel, and the conformance suite runs if the runner's GPU is an M1's or later.
  metal:
    runs-on: macos-26
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: xcodebuild -downloadComponent MetalToolchain
      - run: make python test-build
      - run: .venv/bin/python -m pytest tests/device/test_metal_source.py tests/device/test_mac.py

  homebrew:
    runs-on: macos-26
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      # The formula builds the branch main.
      - run: git checkout -B main
      - run: brew tap local/yoke "$PWD"
      - run: brew install --HEAD local/yoke/yoke
      - run: brew test local/yoke/yoke

  wheel:
    strategy:
      fail-fast: false
      matrix:
        # Debian 12's C library is old enough for most systems, and its other libraries are new enough for yoke.
        include:
          - { runner: ubuntu-latest, image: "debian:12" }
          - { runner: ubuntu-24.04-arm, image: "debian:12" }
          - { runner: macos-26, image: "" }
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.image }}
    timeout-minutes: 40
    env:
      MACOSX_DEPLOYMENT_TARGET: "26.0" # that of Homebrew's libraries, which the wheel holds
    steps:
      - if: matrix.image
        run: apt-get update -qq && apt-get install -y -qq --no-install-recommends ca-certificates make
      - uses: actions/checkout@v5
      - run: make ggml wheel
      - run: python3 -m venv trial && trial/bin/pip install build/wheel/*.whl
      - run: trial/bin/yoke --version && trial/bin/python -c "import yoke"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: build/wheel/*.whl
