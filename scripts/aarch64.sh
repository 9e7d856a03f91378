#!/usr/bin/env bash
# Runs a cargo command for aarch64 on another machine. What it builds runs under qemu, with every optional instruction.
#
#   scripts/aarch64.sh test --package pronghorn-cpu
#
# Needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user, and Rust's standard library for aarch64.
# If `rustup target add aarch64-unknown-linux-gnu` has not installed that, micromamba fetches a toolchain into target/.
set -euo pipefail
cd "$(dirname "$0")/.."
(($#)) || { echo "usage: $0 CARGO_COMMAND [ARGUMENT]..." >&2; exit 64; }

triple=aarch64-unknown-linux-gnu
fallback_version=1.94.0
options=(--target "$triple")

if [[ ! -d $(rustc --print target-libdir --target "$triple") ]]; then
    toolchain=$PWD/target/rust-$fallback_version
    if [[ ! -d $toolchain/lib/rustlib/$triple ]]; then
        command -v micromamba >/dev/null || { echo "$0: first run \`rustup target add $triple\`" >&2; exit 1; }
        micromamba create --quiet --yes --no-deps --prefix "$toolchain" --channel conda-forge \
            {rust,rust-std-"$(uname -m)"-unknown-linux-gnu,rust-std-$triple}=$fallback_version >&2
    fi
    export RUSTC=$toolchain/bin/rustc RUSTDOC=$toolchain/bin/rustdoc RUSTC_WRAPPER=$PWD/scripts/older-rustc.sh
    # That toolchain is older than the workspace asks for, and its own linker is not installed.
    options+=(--ignore-rust-version --config "target.$(uname -m)-unknown-linux-gnu.linker='cc'")
fi

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu"
exec cargo "$1" "${options[@]}" "${@:2}"
