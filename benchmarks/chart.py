"""Draw docs/rounds.svg from the table of round times in docs/performance.md. Needs matplotlib.

python -m benchmarks.chart
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
BATCHES = ("1", "8", "32", "128")
RATIO = re.compile(r"[\d.]+ / [\d.]+ = \**([\d.]+)")


def main() -> None:
    section = (DOCS / "performance.md").read_text().partition("## Rounds")[2].partition("\n## ")[0]
    cases = {line.split("|")[1].strip(): RATIO.findall(line) for line in section.splitlines() if RATIO.search(line)}
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "outrider", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    ratios = {f"batch {batch}": [float(row[index]) for row in cases.values()] for index, batch in enumerate(BATCHES)}
    for index, (label, heights) in enumerate(ratios.items()):
        positions = [case + (index - 1.5) * 0.2 for case in range(len(cases))]
        bars = axes.bar(positions, heights, 0.18, label=label, color=plt.colormaps["Blues"](0.35 + 0.2 * index))
        axes.bar_label(bars, fmt="%.2f", label_type="center", fontsize=7, color="white" if index > 1 else "black")
    axes.axhline(1, color="grey", linestyle="--", label="vLLM")
    axes.set_xticks(range(len(cases)), [name.replace(", ", ",\n", 1) for name in cases])
    axes.set_ylabel("Round time as a share of vLLM's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(DOCS / "rounds.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
