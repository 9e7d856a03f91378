#!/usr/bin/env bash
# Runs a command with stand-ins for the CUDA driver and NVRTC that run the kernels on the CPU, for finding faults in
# indices and layouts with no GPU. It says nothing about speed or races. Needs g++ 12 on x86-64 with AVX2.
#
#   engine/cuda/emulator/run.sh cargo run -- selftest format
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# Compiled kernels contain the emulator, so each version of it has its own folder.
out="$here/../../../target/emulator/$(cat "$here"/*.h "$here"/*.cpp | sha256sum | cut -c1-12)"
flags="-std=c++20 -O1 -mavx2 -mfma -mf16c -fPIC -fno-strict-aliasing -w"
if [[ ! -e $out/libcuda.so ]]; then
    mkdir -p "$out"
    cp "$here/device.h" "$here/threads.h" "$out"
    g++ $flags -x c++-header "$out/device.h"
    g++ $flags -shared -DCOMPILE="\"g++ $flags -shared -include $out/device.h\"" "$here/nvrtc.cpp" -o "$out/libnvrtc.so.13"
    g++ $flags -O2 -shared "$here/driver.cpp" -o "$out/libcuda.so"
fi
LD_LIBRARY_PATH="$out${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" XDG_CACHE_HOME="$out" exec "$@"
