# Runs .ci/run, which is all of hack/test, on a machine with cgroup v2.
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
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    # The test VM and the images of real programs are made from Debian's packages, so the job runs in Debian. A test node
    # creates namespaces, mounts and cgroups, so the container is privileged and sees the runner's cgroups.
    container:
      image: rust:1-bookworm
      options: --privileged --cgroupns=host --init
    steps:
      - name: Check that the runner has cgroup v2
        run: test -e /sys/fs/cgroup/cgroup.controllers

      - name: Allow user namespaces without root, which Ubuntu restricts and the rootless tests need
        run: echo 0 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns

      - uses: actions/checkout@v4
        with:
          # The tests of upgrades build the last release from the history.
          fetch-depth: 0
          persist-credentials: false

      - name: Let git read the checkout, which belongs to the runner's user
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"

      - name: Keep the tools that the tests build, such as kubelet
        uses: actions/cache@v4
        with:
          path: ~/.cache/nacelle/tools
          key: tools-bookworm-${{ hashFiles('hack/tools') }}

      - run: .ci/run
