"""Draws the TPU benchmark's chart from its JSON.

python benchmarks/tpu.py --compiler --json > splash.json                    # on the torch_xla stack
python benchmarks/tpu.py --compiler --json --peer tokamax > tokamax.json    # on the newest stack
python -m benchmarks.chart splash.json tokamax.json docs/images/speed.png
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.cases import CASES

PEERS = {"JAX Splash": "#1f6fb2", "tokamax's Splash": "#e08a1e"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("splash", "tokamax", "image"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in (options.splash, options.tokamax)]
    runs = [[row for row in rows if row["case"] in CASES] for rows in runs]
    chips, cases = (list(dict.fromkeys(row[key] for row in runs[0])) for key in ("chip", "case"))

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, len(chips), sharex=True, sharey=True, squeeze=False)[0]
    for chip, panel in zip(chips, panels, strict=True):
        for offset, rows, (peer, colour) in zip((-0.2, 0.2), runs, PEERS.items(), strict=True):
            ratios = {row["case"]: row["splash_us"] / row["ours_us"] for row in rows if row["chip"] == chip}
            places = np.arange(len(cases)) + offset
            bars = panel.barh(places, [ratios[case] for case in cases], 0.4, color=colour, label=f"over {peer}")
            panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        panel.axvline(1, color="black", linewidth=0.8, zorder=0)
        panel.set(title=chip, xlabel="modelled speed-up, forward + backward", yticks=range(len(cases)), xmargin=0.1)
    panels[0].set_yticklabels(cases)
    panels[0].invert_yaxis()
    panels[0].legend(loc="upper right", frameon=False, fontsize=9)
    figure.savefig(options.image, dpi=110)


if __name__ == "__main__":
    main()
