#!/usr/bin/env bash
# Prints the README's table of cards, from what `inspect` plans for each published shape.
#
#   scripts/cards.sh target/release/pronghorn
set -euo pipefail
cards=(8 12 16 24 32)

cell() {
    local plan slots experts host
    plan=$("$1" inspect "$2" --card "$3G" --host 64G)
    if [[ $plan =~ for\ ([0-9]+)\ of\ each\ layer\'s\ ([0-9]+) ]]; then
        slots=${BASH_REMATCH[1]} experts=${BASH_REMATCH[2]}
        host=$(sed -n 's/^host memory: \([0-9.]*\) GiB/\1/p' <<<"$plan")
        printf ' %d%%, %.0f GiB |' $((100 * slots / experts)) "$host"
    else
        printf ' whole |'
    fi
}

row() {
    printf '| %s |' "$3"
    for card in "${cards[@]}"; do cell "$1" "$2" "$card"; done
    echo
}

printf '| Card |'
printf ' %d GB |' "${cards[@]}"
printf '\n|---|'
printf -- '--:|%.0s' "${cards[@]}"
echo
row "$1" qwen3-30b-a3b "Qwen3-30B-A3B Q4_K_M"
row "$1" qwen3.6-35b-a3b "Qwen3.6-35B-A3B UD-Q4_K_M"
row "$1" qwen3.8-flash-next "Qwen3.8-Flash-Next UD-IQ1_S"
