#!/usr/bin/env bash
# Builds the release archive in target/, and prints its path. The binary has its kernels and shapes inside.
#
#   scripts/archive.sh [aarch64]
#
# Unless it is named, the processor is this machine's. scripts/aarch64.sh says what a cross build needs.
set -euo pipefail
cd "$(dirname "$0")/.."

processor=${1:-$(uname -m)}
target=${CARGO_TARGET_DIR:-target}
case $processor in
"$(uname -m)") cargo=cargo binary=$target/release/pronghorn ;;
aarch64) cargo=scripts/aarch64.sh binary=$target/aarch64-unknown-linux-gnu/release/pronghorn ;;
*) echo "usage: $0 [aarch64]" >&2; exit 64 ;;
esac
# Cargo knows how to run a binary for another processor.
pronghorn() { $cargo run --quiet --release --locked --package pronghorn -- "$@"; }

$cargo build --release --locked --package pronghorn
name=pronghorn-$(pronghorn --version | cut -d' ' -f2)-$processor-linux
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

# The layout is that of a prefix such as ~/.local.
install -D "$binary" "$stage/$name/bin/pronghorn"
install -D scripts/replicas.sh "$stage/$name/bin/pronghorn-replicas"
install -Dm644 -t "$stage/$name/share/doc/pronghorn" README.md LICENSE
install -Dm644 engine/server/web/vendor/licences.txt "$stage/$name/share/doc/pronghorn/web-licences.txt"
cp -r docs "$stage/$name/share/doc/pronghorn"
for file in bash:bash-completion/completions/pronghorn zsh:zsh/site-functions/_pronghorn fish:fish/vendor_completions.d/pronghorn.fish; do
    pronghorn completions "${file%%:*}" | install -Dm644 /dev/stdin "$stage/$name/share/${file#*:}"
done
tar --create --gzip --owner=0 --group=0 --file "$target/$name.tar.gz" --directory "$stage" "$name"
echo "$target/$name.tar.gz"
