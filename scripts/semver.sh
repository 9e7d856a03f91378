#!/usr/bin/env bash
# Fails if a library crate breaks a public item of the released commit. Needs a clone with its history, and builds
# cargo-semver-checks on first use.
set -euo pipefail
cd "$(dirname "$0")/.."

released=39dfa8c
checker_version=0.51.0
crates=(chat checks cpu cuda gguf model runtime server synth)

export CARGO_TARGET_DIR
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
home=$CARGO_TARGET_DIR/semver
checker=$home/checker-$checker_version/bin/cargo-semver-checks
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Unoptimised, since compiling it takes far longer than running it.
[[ -x $checker ]] || CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false cargo install --quiet --debug --locked \
    --version $checker_version --root "${checker%/bin/*}" --target-dir "$scratch/build" cargo-semver-checks

# The checker reads rustdoc's JSON. Left to make that itself, it compiles every crate's dependencies twice over. Here
# only rustdoc is told to allow the unstable format, so the dependencies that cargo has already checked stay fresh.
printf '#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$@"\n' >"$home/rustdoc"
chmod +x "$home/rustdoc"

# Describes the crates of the workspace in folder $1 into folder $2.
describe() {
    local flags="-Z unstable-options --output-format json --document-private-items --document-hidden-items"
    rm -f "$CARGO_TARGET_DIR"/doc/pronghorn_*.json
    (cd "$1" && RUSTDOC=$home/rustdoc RUSTDOCFLAGS="$flags --cap-lints allow" \
        cargo doc --quiet --no-deps --lib "${crates[@]/#/--package=pronghorn-}")
    mkdir -p "$2"
    mv "$CARGO_TARGET_DIR"/doc/pronghorn_*.json "$2"
}

baseline=$home/$released-$(rustdoc --version | cut -d' ' -f2)
if [[ ! -d $baseline ]]; then
    git archive --prefix=source/ $released | tar -x -C "$scratch"
    # Under one version, cargo would take the two trees' crates for each other in the target folder that they share.
    sed -i 's/^version = .*/version = "0.0.0"/' "$scratch/source/Cargo.toml"
    describe "$scratch/source" "$scratch/baseline"
    mv "$scratch/baseline" "$baseline"
fi
describe . "$scratch/current"

status=0
for crate in "${crates[@]}"; do
    echo "pronghorn-$crate" >&2
    "$checker" semver-checks --release-type minor \
        --baseline-rustdoc "$baseline/pronghorn_$crate.json" \
        --current-rustdoc "$scratch/current/pronghorn_$crate.json" || status=1
done
exit $status
