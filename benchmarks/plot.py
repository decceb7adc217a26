"""Draws the cost of a job. It runs in the peers' environment, which has matplotlib."""

import json
import sys

from matplotlib.figure import Figure

costs = json.loads(sys.argv[1])
figure = Figure(figsize=(8, 3.2), layout="constrained")
panels = figure.subplots(2, sharex=True, height_ratios=(5, 3))
for axes, title in zip(panels, ("In memory", "Stored"), strict=True):
    names = sorted((name for name in costs if ("SQLite" in name) == (title == "Stored")), key=costs.get, reverse=True)
    colours = ["#1f6feb" if name.startswith("subflows") else "#afb8c1" for name in names]
    axes.bar_label(axes.barh(names, [costs[name] for name in names], color=colours), fmt="{:,.0f}", padding=4)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(left=False)
    axes.margins(x=0.1)
panels[1].set_xlabel("µs for each structured job, in a fan-out of 1,000 on an instant model (less is better)")
figure.savefig(sys.argv[2], dpi=110)
