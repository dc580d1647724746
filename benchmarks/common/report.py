"""The step benchmark's results as tables and as a plot."""

import numpy as np

BOUNDS = ("floor", "copy")
TABLES = ("step", "lookup", "step by the host's clock", "lookup by the host's clock")


def markdown(header, rows):
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]
    )


def figures(rows):
    """A table of `(what, measured)`."""
    return markdown(["", "measured"], [[what, f"{x:.3g}"] for what, x in rows])


def ratio(cell, peer, what):
    """How many times as long the peer took as we did in the turns beside it."""
    times = cell["peers"].get(peer, {}).get(what)
    return times and times["peer_ms"] / times["ours_ms"]


def _peers(cells, what):
    return list(
        dict.fromkeys(peer for cell in cells for peer in cell["peers"] if ratio(cell, peer, what))
    )


def table(cells, what):
    cells = [cell for cell in cells if what in cell]
    peers = _peers(cells, what)

    def entry(cell, peer):
        if not (times := ratio(cell, peer, what)):
            return "-"
        milliseconds = cell["peers"][peer][what]["peer_ms"]
        return f"{float(f'{milliseconds:.3g}'):g} ({1 / times if peer in BOUNDS else times:.2f}x)"

    rows = [
        [
            cell["workload"],
            cell["optimizer"],
            f"{cell[what]:.3g}",
            *(entry(cell, peer) for peer in peers),
        ]
        for cell in cells
    ]
    means = [
        np.exp(np.mean([np.log(r) for c in cells if (r := ratio(c, peer, what))])) for peer in peers
    ]
    means = [
        f"{1 / mean if peer in BOUNDS else mean:.2f}x"
        for peer, mean in zip(peers, means, strict=True)
    ]
    return markdown(
        [f"{what}, ms", "optimizer", "ours", *peers], [*rows, ["geometric mean", "", "", *means]]
    )


def text(results):
    parts = [
        results["machine"],
        "In brackets: the peer's time over ours; for the floor and the copy, ours over that.",
        *(
            table(results["cells"], what)
            for what in TABLES
            if any(what in x for x in results["cells"])
        ),
    ]
    if results["properties"]:
        parts.append(figures(results["properties"]))
    return "\n\n".join(parts)


def plot(results, path):
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    cells = [cell for cell in results["cells"] if "step" in cell]
    figure, axes = pyplot.subplots(figsize=(9, 1.5 + 0.22 * len(cells)), layout="constrained")
    places = np.arange(len(cells))
    axes.plot([cell["step"] for cell in cells], places, "o", color="black", label="ours", zorder=3)
    for peer, marker in zip(_peers(cells, "step"), "sD^v<>p", strict=False):
        times = [
            cell["peers"].get(peer, {}).get("step", {}).get("peer_ms", np.nan) for cell in cells
        ]
        axes.plot(times, places, "|" if peer == "floor" else marker, markersize=7, label=peer)
    axes.set_yticks(places, [f"{cell['workload']}, {cell['optimizer']}" for cell in cells])
    axes.set(xscale="log", xlabel="milliseconds a step (median)")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.suptitle(results["machine"], fontsize=9)
    figure.legend(loc="outside lower center", ncols=6)
    figure.savefig(path, dpi=110)
