#!/usr/bin/env bash
# Builds the release archive in target/, and prints its path. The binary has its kernels and shapes inside.
set -euo pipefail
cd "$(dirname "$0")/.."

cargo build --release --locked --package pronghorn
target=${CARGO_TARGET_DIR:-target}
binary=$target/release/pronghorn
name=pronghorn-$("$binary" --version | cut -d' ' -f2)-$(uname -m)-linux
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

# The layout is that of a prefix such as ~/.local.
install -D "$binary" "$stage/$name/bin/pronghorn"
install -D scripts/replicas.sh "$stage/$name/bin/pronghorn-replicas"
install -Dm644 -t "$stage/$name/share/doc/pronghorn" README.md LICENSE
install -Dm644 engine/server/web/vendor/licences.txt "$stage/$name/share/doc/pronghorn/web-licences.txt"
cp -r docs "$stage/$name/share/doc/pronghorn"
for file in bash:bash-completion/completions/pronghorn zsh:zsh/site-functions/_pronghorn fish:fish/vendor_completions.d/pronghorn.fish; do
    "$binary" completions "${file%%:*}" | install -Dm644 /dev/stdin "$stage/$name/share/${file#*:}"
done
tar --create --gzip --owner=0 --group=0 --file "$target/$name.tar.gz" --directory "$stage" "$name"
echo "$target/$name.tar.gz"
