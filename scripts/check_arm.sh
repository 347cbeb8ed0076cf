#!/usr/bin/env bash
# Runs the CPU kernels' tests on an emulated ARM CPU, from x86 Debian 12 with qemu-user installed.
# Usage: scripts/check_arm.sh DIRECTORY [pytest options]. The ARM environment is installed in DIRECTORY.
set -euo pipefail
prefix=$(realpath "${1:?pass a directory for the ARM environment}")
cd "$(dirname "$0")/.."

if [ ! -e "$prefix/wheels/torch" ]; then
    mkdir -p "$prefix"/apt/{lists,archives}/partial
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State::Status=/dev/null
        -o Dir::State="$prefix/apt" -o Dir::Cache="$prefix/apt")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3.11 libstdc++6 libgomp1
    for package in "$prefix"/apt/archives/*.deb; do dpkg -x "$package" "$prefix"; done
    install=(python -m pip install --quiet --no-compile --target "$prefix/wheels" --only-binary :all:
        --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64)
    "${install[@]}" hypothesis numba pytest sympy typing-extensions
    # Later ARM wheels of torch need CUDA's libraries, and pip would choose its dependencies for x86.
    "${install[@]}" --no-deps torch==2.10.0
fi

# LLVM would read the host's /proc/cpuinfo, so name the CPU that qemu emulates.
export NUMBA_CPU_NAME=neoverse-n1 NUMBA_CPU_FEATURES= NUMBA_CACHE_DIR="$prefix/numba"
export PYTHONPATH="kernels:$prefix/wheels" PYTHONHOME="$prefix/usr"
export COSVQ_CPU_KERNEL=neon_dot  # so that no test can skip
exec qemu-aarch64 -cpu neoverse-n1 -L "$prefix" "$prefix/usr/bin/python3.11" \
    -m pytest tests/kernels/test_cpu.py -k neon_dot "${@:2}"
