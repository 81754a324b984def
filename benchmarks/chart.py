"""Draw docs/loads.svg from the table of serving loads in docs/performance.md. Needs matplotlib.

python -m benchmarks.chart
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| (\w+) \| `(\w+)` \|.*\| \**([\d.]+)\** \| [\d.]+ \|$", re.MULTILINE)  # shape, load, ratio
BAR_WIDTH = 0.38


def main() -> None:
    section = (DOCS / "performance.md").read_text().partition("## Serving loads")[2].partition("\n## ")[0]
    ratios: dict[str, dict[str, float]] = {}
    for shape, load, ratio in ROW.findall(section):
        ratios.setdefault(shape, {})[load] = float(ratio)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "outrider", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    for index, (shape, by_load) in enumerate(ratios.items()):
        positions = [load + (index - 0.5) * BAR_WIDTH for load in range(len(by_load))]
        color = plt.colormaps["Blues"](0.45 + 0.4 * index)
        bars = axes.bar(positions, list(by_load.values()), BAR_WIDTH, label=shape, color=color)
        axes.bar_label(bars, fmt="%.2f", label_type="center", fontsize=9, color="white" if index else "black")
        axes.set_xticks(range(len(by_load)), list(by_load))
    axes.axhline(1, color="grey", linestyle="--", zorder=0, label="The better of SGLang and vLLM")
    axes.set_ylabel("Tokens a second, over the peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(DOCS / "loads.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
