#!/usr/bin/env bash
# Everything that must hold before a change lands. Fetches what the tests need into target/ on first use,
# runs no benchmark and changes no tracked file.
#
#   ./preflight.sh [--allow-skip STEP]...
#
# Exits 1 if a step failed, and 5 if one was skipped that was not allowed to be.
set -uo pipefail
cd "$(dirname "$0")"

allowed=("GPU tests" "public items")
while (($#)); do
    [[ $1 == --allow-skip && $# -ge 2 ]] || { echo "usage: $0 [--allow-skip STEP]..." >&2; exit 64; }
    allowed+=("$2")
    shift 2
done

results=()
status=0

step() {
    local name=$1 start=$SECONDS verdict=ok
    shift
    echo "== $name" >&2
    "$@" || { verdict=FAIL; status=1; }
    results+=("$(printf '%-4s  %-22s %4d s' "$verdict" "$name" $((SECONDS - start)))")
}

# A step that is skipped if its first argument, a command line, fails.
step_given() {
    local need=$1 name=$2
    shift
    $need >/dev/null 2>&1 && { step "$@"; return; }
    results+=("$(printf 'SKIP  %-22s `%s` fails here' "$name" "$need")")
    printf '%s\n' "${allowed[@]}" | grep -qxF "$name" || ((status)) || status=5
}

python_packages() {
    cmp -s requirements-dev.txt target/python/installed.txt && return
    python3 -m venv target/python &&
        target/python/bin/pip install --quiet --no-compile --requirement requirements-dev.txt &&
        cp requirements-dev.txt target/python/installed.txt
}

node_packages() {
    cmp -s package-lock.json node_modules/installed.json && return
    npm ci --ignore-scripts --no-audit --no-fund --loglevel=error && cp package-lock.json node_modules/installed.json
}

# Arm's kernels run under emulation. The rest of the workspace is only checked, which costs far less than building it.
aarch64() {
    # These checks have run natively, and they slow both the build and the emulation.
    local unchecked=(--config=profile.dev.package.pronghorn-cpu.{debug-assertions,overflow-checks}=false)
    scripts/aarch64.sh check --quiet --workspace --locked &&
        scripts/aarch64.sh test --quiet --package pronghorn-cpu --lib --locked "${unchecked[@]}" -- --show-output |
        tee target/aarch64.txt &&
        grep -q "neon-i8mm matches the twin" target/aarch64.txt
}

# It has a toolchain and a target folder of its own, so it runs from the start, whenever the other steps leave a core idle.
has_aarch64="hash aarch64-linux-gnu-gcc qemu-aarch64"
mkdir -p target
if $has_aarch64 2>/dev/null; then
    (renice -n 19 -p $BASHPID && CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-target}/aarch64 aarch64) >target/aarch64.log 2>&1 &
    aarch64_process=$!
fi

await_aarch64() {
    wait "$aarch64_process" || { cat target/aarch64.log; false; }
}

# In the workspace's target folder and profile, most of the libraries have been checked already.
fuzz_targets() (
    CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
    export CARGO_TARGET_DIR CARGO_PROFILE_DEV_OPT_LEVEL=1 CARGO_PROFILE_DEV_DEBUG=false
    # Nothing is linked, so libFuzzer's C++ need not be built.
    export CUSTOM_LIBFUZZER_PATH=$CARGO_TARGET_DIR/libunused.a
    cd fuzz && cargo fmt --check && cargo clippy --locked -- -D warnings
)

step "python packages" python_packages
export PATH="$PWD/target/python/bin:$PATH"
nvrtc=$(echo "$PWD"/target/python/lib/python3*/site-packages/nvidia/cu13/lib)
export LD_LIBRARY_PATH="$nvrtc${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
step_given "npm --version" "node packages" node_packages
step "llama.cpp source" python3 oracles/llama_cpp.py fetch

step_given "cargo fmt --version" rustfmt cargo fmt --all --check
step clang-format bash -c "git ls-files -z '*.cu' '*.cuh' '*.h' '*.cpp' | xargs -0 clang-format --dry-run -Werror"
step_given "cargo clippy --version" clippy cargo clippy --workspace --all-targets --locked -- -D warnings
step_given "cargo clippy --version" "fuzz targets" fuzz_targets
step "ruff format" ruff format --check --quiet
step "ruff check" ruff check --quiet
step mypy mypy
step_given "npm --version" "prettier and eslint" npm run --silent lint
step_given "npm --version" tsc npm run --silent types
# Its checker takes 12 minutes of CPU time to build, so the first run is left to the developer.
step_given "compgen -G ${CARGO_TARGET_DIR:-target}/semver/checker-*/bin/*" "public items" scripts/semver.sh
step tests cargo test --workspace --locked --no-fail-fast
step_given "nvidia-smi -L" "GPU tests" cargo test --workspace --locked --no-fail-fast -- --ignored

# The kernels that most cards run, on the CPU. Each further model takes g++ about 20 seconds, so this leaves out the tests
# that go through every architecture.
step_given "g++ --version" "emulated kernels" engine/cuda/emulator/run.sh \
    cargo test --workspace --locked --lib --test take_back --test offload -- --ignored portable
step_given "g++ --version" "mock drivers" cargo test --workspace --locked --test drivers -- --ignored

# The tests have just built these.
check() { "${CARGO_TARGET_DIR:-target}/debug/$1"; }
agent_record() { cargo test --quiet --workspace --locked -- --list | check check-agent-record >target/owed.txt; }
step_given "chromium --version" "browser tests" npm test --silent
step "specs and records" agent_record
step "oracle pins" check check-oracle-pins
step "published tables" check check-model-checklist
step_given "$has_aarch64" aarch64 await_aarch64

printf '%s\n' "${results[@]}"
cat target/owed.txt
exit $status
