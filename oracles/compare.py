#!/usr/bin/env python3
"""Compare two files of logits (raw little-endian f32, positions x vocabulary). Needs only numpy."""

import argparse
import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]


@dataclass
class Agreement:
    positions: int
    mean_kl: float
    worst_kl: float
    worst_position: int
    same_top: float
    mean_relative_error: float
    worst_relative_error: float


def log_softmax(row: Floats) -> Floats:
    shifted: Floats = row - row.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def compare(reference: Floats, other: Floats) -> Agreement:
    """KL is in nats, from the reference; relative error is a position's error norm over the reference's norm."""
    kl, error, same = [], [], []
    for narrow_expected, narrow_got in zip(reference, other, strict=True):
        expected, got = narrow_expected.astype(np.float64), narrow_got.astype(np.float64)
        log_p = log_softmax(expected)
        kl.append(np.exp(log_p) @ (log_p - log_softmax(got)))
        error.append(np.linalg.norm(got - expected) / np.linalg.norm(expected))
        same.append(expected.argmax() == got.argmax())
    return Agreement(
        positions=len(kl),
        mean_kl=float(np.mean(kl)),
        worst_kl=float(np.max(kl)),
        worst_position=int(np.argmax(kl)),
        same_top=float(np.mean(same)),
        mean_relative_error=float(np.mean(error)),
        worst_relative_error=float(np.max(error)),
    )


def read(path: Path, vocabulary: int) -> Floats:
    size = path.stat().st_size
    if vocabulary <= 0 or size == 0 or size % (4 * vocabulary):
        raise ValueError(f"{path} has {size} bytes, which is not a whole number of rows of {vocabulary} logits")
    logits = np.fromfile(path, dtype="<f4").reshape(-1, vocabulary)
    if not np.isfinite(logits).all():
        raise ValueError(f"{path} has logits that are not finite")
    return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("--vocab", type=int, required=True, help="logits a position")
    parser.add_argument("--max-kl", type=float, help="fail if the mean KL is above this")
    arguments = parser.parse_args()
    try:
        reference, other = read(arguments.reference, arguments.vocab), read(arguments.other, arguments.vocab)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    if len(reference) != len(other):
        sys.exit(f"error: the files have {len(reference)} and {len(other)} positions")
    agreement = compare(reference, other)
    print(
        json.dumps(
            {
                name: float(f"{value:.4g}") if isinstance(value, float) else value
                for name, value in asdict(agreement).items()
            }
        )
    )
    if arguments.max_kl is not None and agreement.mean_kl > arguments.max_kl:
        sys.exit(f"error: the mean KL is above {arguments.max_kl}")


if __name__ == "__main__":
    main()
