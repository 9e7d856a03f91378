#!/usr/bin/env python3
"""Fetch, verify, build and pack the pinned llama.cpp. Needs only the standard library, and cmake and ninja to build."""

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
HOME = ROOT / "target" / "oracles"
SOURCE = HOME / "llama.cpp"


def pinned(oracle: str) -> dict[str, str]:
    """The one-line fields of an oracle's page."""
    return dict(re.findall(r"^(\w+): (\S+)\s*$", (HERE / f"{oracle}.md").read_text(), re.MULTILINE))


PIN = pinned("llama-cpp")
PACKAGE, VERSION = PIN["package"].split("==")
STEM = f"{PACKAGE.replace('-', '_')}-{VERSION}"
FOLDER = f"{STEM}/vendor/llama.cpp"
# Holds the digest of the archive that the source came from.
STAMP = ".pinned"

TOOLS = ["llama-batched-bench", "llama-server"]
NOT_NEEDED_TO_BUILD = ["models", "docs", "media", "tests", "examples", "benches"]
CONFIGURE = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DGGML_CCACHE=OFF",
    # Left alone, it would report the commit of whichever repository it is unpacked in.
    f"-DLLAMA_BUILD_COMMIT={PIN['pin']}",
    "-DLLAMA_BUILD_NUMBER=0",
]
CONFIGURE_CUDA = ["-DGGML_CUDA=ON", "-DGGML_NATIVE=OFF", "-DGGML_CUDA_NCCL=OFF"]


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


def succeeds(*command: str | Path) -> bool:
    return subprocess.run(command, check=False, stdout=sys.stderr).returncode == 0


def download(folder: Path) -> Path:
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--no-deps"]
    run(*pip, "--no-binary", PACKAGE, "--dest", folder, PIN["package"])
    return folder / f"{STEM}.tar.gz"


def fetch(archive: Path | None = None) -> None:
    """Put the pinned source at SOURCE, unless it is there."""
    stamp = SOURCE / STAMP
    if stamp.is_file() and stamp.read_text() == PIN["sha256"]:
        return
    HOME.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=HOME) as scratch:
        archive = archive or download(Path(scratch))
        with archive.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if digest != PIN["sha256"]:
            sys.exit(f"error: {archive} has sha256 {digest}, but oracles/llama-cpp.md says {PIN['sha256']}")
        run("tar", "-xzf", archive, "-C", scratch, "--no-same-owner", FOLDER)
        unpacked = Path(scratch) / FOLDER
        # This submodule link leads nowhere, which makes ninja reconfigure for ever.
        (unpacked / ".git").unlink()
        (unpacked / STAMP).write_text(digest)
        shutil.rmtree(SOURCE, ignore_errors=True)
        unpacked.rename(SOURCE)


def compress(out: Path, folder: Path, level: int, *arguments: str) -> None:
    partial = out.with_name(out.name + ".partial")
    run("tar", "-I", f"xz -T0 -{level}", "-cf", partial, "-C", folder, *arguments)
    partial.rename(out)


def pack_source(out: Path) -> None:
    """Pack the source and this script, so that `build` works wherever the archive is unpacked."""
    fetch()
    source = SOURCE.relative_to(ROOT)
    excluded = [f"--exclude={source / name}" for name in NOT_NEEDED_TO_BUILD]
    ours = [f"{HERE.name}/{name}" for name in (Path(__file__).name, "llama-cpp.md", "logits.cpp")]
    compress(out, ROOT, 2, "--dereference", "--anchored", *excluded, *ours, str(source))


def compile_program(source: str, out: Path) -> bool:
    """One of our own programs, against the libllama in the folder of `out`."""
    includes = [f"-I{SOURCE / 'include'}", f"-I{SOURCE / 'ggml' / 'include'}"]
    link = [f"-L{out.parent}", "-lllama", "-Wl,-rpath,$ORIGIN", "-Wl,--allow-shlib-undefined"]
    compiler = os.environ.get("CXX", "c++")
    return succeeds(compiler, "-std=c++17", "-O1", *includes, HERE / source, *link, "-o", out)


def build(arguments: argparse.Namespace) -> None:
    """Build as much as will build, pack it if asked, and only then report a failure."""
    fetch()
    folder: Path = (arguments.dir or HOME / arguments.device).resolve()
    options = CONFIGURE + [f"-D{definition}" for definition in arguments.define]
    if arguments.device == "cuda":
        options += [*CONFIGURE_CUDA, f"-DCMAKE_CUDA_ARCHITECTURES={arguments.arch}-real"]
    run("cmake", "-S", SOURCE, "-B", folder, "-G", "Ninja", *options)
    # ggml comes first because its CUDA files take longest.
    whole = succeeds("ninja", "-C", folder, "-k", "0", "-j", str(arguments.jobs), "ggml", "llama", *arguments.tools)
    binaries = folder / "bin"
    whole &= compile_program("logits.cpp", binaries / "llama-logits")
    if arguments.pack:
        whole &= succeeds("strip", *(path for path in binaries.iterdir() if not path.is_symlink()))
        compress(arguments.pack.resolve(), folder, 3, "bin")
    if not whole:
        sys.exit(f"error: some targets failed; the rest are in {binaries}")
    print(binaries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("fetch", help=f"put the verified source at {SOURCE.relative_to(ROOT)}")
    command.add_argument("--archive", type=Path, help="a copy of the archive, instead of downloading it")
    command.set_defaults(action=lambda arguments: fetch(arguments.archive))

    command = commands.add_parser("pack", help="pack the source for a host with no network")
    command.add_argument("out", type=Path, metavar="FILE.tar.xz")
    command.set_defaults(action=lambda arguments: pack_source(arguments.out.resolve()))

    command = commands.add_parser("build", help="build libllama, llama-logits and the tools; print where they are")
    command.add_argument("device", choices=["cpu", "cuda"])
    command.add_argument("--arch", default="90", help="compute capability (default: 90, an H100)")
    command.add_argument("--dir", type=Path, help="build folder (default: target/oracles/DEVICE)")
    command.add_argument("--tools", nargs="*", default=TOOLS, help=f"default: {' '.join(TOOLS)}")
    command.add_argument("--pack", type=Path, metavar="FILE.tar.xz", help="also pack the stripped, relocatable bin/")
    command.add_argument("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)) + 2)
    command.add_argument("-D", dest="define", action="append", default=[], metavar="NAME=VALUE", help="for cmake")
    command.set_defaults(action=build)

    arguments = parser.parse_args()
    try:
        arguments.action(arguments)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
