#!/usr/bin/env bash
# Starts replicas of the server on loopback, one to a GPU, behind vllm-router. Stopping the script stops them all.
#
#   replicas.sh COUNT PORT FLAG...
#
# The router listens on PORT, the replicas on the ports after it, and the router's metrics on the next. The flags are
# those of `pronghorn serve`.
set -euo pipefail

[[ $# -ge 3 && $1 =~ ^[1-9][0-9]*$ && $2 =~ ^[1-9][0-9]*$ ]] || { echo "usage: $0 COUNT PORT FLAG..." >&2; exit 64; }
count=$1 port=$2
shift 2
for program in pronghorn vllm-router; do
    command -v $program >/dev/null || { echo "$program is not on the PATH" >&2; exit 69; }
done

trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT
trap 'exit 0' INT TERM
IFS=, read -ra cards <<<"${CUDA_VISIBLE_DEVICES:-}"
urls=() replicas=()
for ((index = 0; index < count; index++)); do
    CUDA_VISIBLE_DEVICES=${cards[index]:-$index} pronghorn serve "$@" --metrics --host 127.0.0.1 --port $((port + 1 + index)) &
    urls+=("http://127.0.0.1:$((port + 1 + index))") replicas+=($!)
    echo "replica ${urls[index]} is process $!"
done

# The router would wait a long time for a replica that failed to start.
healthy() { (exec 3<>"/dev/tcp/127.0.0.1/$1" && printf 'GET /health HTTP/1.0\r\n\r\n' >&3 && grep -q '"ok"' <&3) 2>/dev/null; }
for index in "${!replicas[@]}"; do
    until healthy $((port + 1 + index)); do
        kill -0 "${replicas[index]}" 2>/dev/null || { echo "${urls[index]} did not start" >&2; exit 1; }
        sleep 0.2
    done
done

vllm-router --policy cache_aware --worker-urls "${urls[@]}" --host 127.0.0.1 --port "$port" \
    --prometheus-host 127.0.0.1 --prometheus-port $((port + 1 + count)) >&2 &
wait $!
