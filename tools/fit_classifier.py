"""Fits the word weights of src/plan/question/classifier.c by logistic regression, and prints them as its table.

tools/fit_classifier.py tests/data/requests-development.tsv > src/plan/question/classifier_weights.h
"""

import re
import sys
import textwrap
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np

STEM_BYTES, LEAST_WEIGHT = 6, 0.1


def features(request: str) -> list[str]:
    """As classifier.c makes them: each stem, and each pair of neighbours, with ^ before the first."""
    stems = []
    for word in re.finditer("[A-Za-z0-9]+|[?]", re.sub("[？؟]", "?", request)):
        is_name = re.fullmatch("[A-Z][a-z].*", word[0]) and re.search("[A-Za-z,] $", word.string[: word.start()])
        stems.append("N" if is_name else "0" if word[0][0].isdigit() else word[0][:STEM_BYTES].lower())
    return stems + [f"{a} {b}" for a, b in pairwise(["^", *stems])]


def main(path: str) -> None:
    rows = [line.split("\t") for line in Path(path).read_text().splitlines() if not line.startswith("#")]
    counts = [Counter(features(request)) for _, request in rows]
    names = sorted(name for name, n in Counter(name for count in counts for name in count).items() if n >= 2)
    x = np.array([[count[name] for name in names] + [1] for count in counts], dtype=np.float32)
    y = np.array([label == "whole" for label, _ in rows], dtype=np.float32)
    weights = np.zeros(x.shape[1], np.float32)
    for _ in range(3000):
        weights -= x.T @ (1 / (1 + np.exp(-x @ weights)) - y) / len(y) + 5e-4 * weights

    kept = [(name, w) for name, w in zip(names, weights, strict=False) if abs(w) >= LEAST_WEIGHT]
    table = " ".join(f'{{"{name}",~{round(100 * w)}}},'.replace(" ", "~") for name, w in kept)
    print("/* classifier_weights.h: made by tools/fit_classifier.py. Hundredths of a logit, in strcmp's order. */")
    print(f"#pragma once\n\nenum {{ BIAS = {round(100 * weights[-1])} }};\n\n/* clang-format off */")
    print("static const struct weighted {\n    const char *feature;\n    int weight;\n} weights[] = {")
    print(
        textwrap.fill(table, 120, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False).replace(
            "~", " "
        )
    )
    print("};\n/* clang-format on */")


if __name__ == "__main__":
    main(sys.argv[1])
