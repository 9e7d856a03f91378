#!/usr/bin/env bash
# Copies the chat page's libraries and their licences from node_modules, at the versions in package-lock.json. The
# copies are committed, so that building needs no Node. With --check, fails if they differ and changes nothing.
set -euo pipefail
cd "$(dirname "$0")/.."

vendor=engine/server/web/vendor
fresh=$(mktemp -d)
trap 'rm -rf "$fresh"' EXIT

# The source maps are not served.
sed '/^\/\/# sourceMappingURL=/d' node_modules/marked/lib/marked.esm.js >"$fresh/marked.js"
sed '/^\/\/# sourceMappingURL=/d' node_modules/dompurify/dist/purify.min.js >"$fresh/purify.js"
for package in marked dompurify; do
    version=$(node --print "JSON.parse(fs.readFileSync('node_modules/$package/package.json')).version")
    printf '==== %s %s ====\n\n%s\n\n' "$package" "$version" "$(cat "node_modules/$package/LICENSE")"
done >"$fresh/licences.txt"

for file in "$fresh"/*; do
    if [[ ${1:-} == --check ]]; then
        cmp "$file" "$vendor/${file##*/}"
    else
        cp "$file" "$vendor"
    fi
done
