#!/usr/bin/env bash
# Wraps the rustc that scripts/aarch64.sh falls back on. rustyline uses `cfg_select!`, which is stable from Rust 1.95.
[[ ${CARGO_PKG_NAME:-} == rustyline ]] && RUSTC_BOOTSTRAP=1 exec "$@" -Zcrate-attr='feature(cfg_select)'
exec "$@"
