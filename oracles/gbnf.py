#!/usr/bin/env python3
"""Ask the pinned llama.cpp which texts its sample grammars accept, and write its verdicts for engine/chat/tests.

The texts are a few that fit each grammar, and seeded edits of them. Needs a C++ compiler.
"""

import json
import os
import random
import subprocess
import tempfile
from pathlib import Path

from llama_cpp import ROOT, SOURCE, fetch, run

OUT = ROOT / "engine/chat/tests/gbnf.json"
TEXTS_TRIED = 400
# Of each verdict, for each grammar.
TEXTS_KEPT = 30
ODD_CHARACTERS = '\t\n\r\x00\x7f\x85\u2028 "\\-0é茶ゟ😀'
JSON_VALUES = [
    '"a\\n\\u00e9茶"',
    "-0.5e+12",
    "1e0",
    "1e10",
    "01",
    "1234567890123456",
    "12345678901234567",
    '[{"k": null}]',
]
FITTING = {
    "arithmetic": ["a_1 +2*(b/ 3)= 7\n", "1=x\n\n2-y=(4)\n"],
    "c": [
        "",
        "int f(char c){return -(c+1)*g(2, c);}",
        "float g(){// x\n/* a*b **/ */if(a<=1){b = 2;}else{}}",
        "int m(){for(int i = 0; i!=9; i = i+1){h ();}while(1>0){}}",
    ],
    "chess": ["1. e4 e5\n2. Nf3 Nbxc6+\n", "1. O-O-O O-O\n10. exd8=Q# Qh4xe1\n"],
    "english": ["It's [a]\ttest,\nok?", "x\\^_`{|}~ 9"],
    "japanese": ["お茶 ヲ、\nのむ。", "ぁゟァヿ一鿿〾"],
    "json": ["{ }\n\t", *(f'{{"a": {value},"b":true}}' for value in JSON_VALUES)],
    "json_arr": ["[\n]", *(f"[\n {value},\nfalse ]" for value in JSON_VALUES)],
    "list": ["- tea\n- 茶 é\n", "-  -\n"],
}


def build_validator(folder: Path) -> Path:
    """From the few files that it needs. What they call in the rest of the library is never reached."""
    sources = ["tests/test-gbnf-validator.cpp", "src/llama-grammar.cpp", "src/unicode.cpp", "src/unicode-data.cpp"]
    includes = [f"-I{SOURCE / name}" for name in ("include", "ggml/include")]
    options = ["-std=c++17", "-no-pie", "-static", "-Wl,--unresolved-symbols=ignore-all"]
    program = folder / "validator"
    run(os.environ.get("CXX", "c++"), *options, *includes, *(SOURCE / name for name in sources), "-o", program)
    return program


def texts_near(fitting: list[str], chance: random.Random) -> list[str]:
    texts = list(fitting)
    for _ in range(TEXTS_TRIED):
        text = chance.choice(fitting)
        at = chance.randint(0, len(text))
        inserted = chance.choice(["", chance.choice(text or "x"), chance.choice(ODD_CHARACTERS)])
        texts.append(text[:at] + inserted + text[at + chance.choice([0, 1, 1, len(text)]) :])
    return list(dict.fromkeys(texts))


def accepts(validator: Path, grammar: Path, text: str) -> bool:
    path = validator.with_name("text")
    path.write_bytes(text.encode())
    verdict = subprocess.run([validator, grammar, path], check=True, capture_output=True).stdout
    if not verdict.startswith((b"Input string is valid", b"Input string is invalid")):
        raise ValueError(verdict)
    return verdict.startswith(b"Input string is valid")


def main() -> None:
    fetch()
    verdicts = {}
    with tempfile.TemporaryDirectory() as scratch:
        validator = build_validator(Path(scratch))
        for grammar in sorted((SOURCE / "grammars").glob("*.gbnf")):
            texts = texts_near(FITTING[grammar.stem], random.Random(1))
            accepted = [text for text in texts if accepts(validator, grammar, text)]
            refused = [text for text in texts if text not in accepted]
            verdicts[grammar.stem] = {"accepted": accepted[:TEXTS_KEPT], "refused": refused[:TEXTS_KEPT]}
    OUT.write_text(json.dumps(verdicts, indent=1) + "\n")


if __name__ == "__main__":
    main()
