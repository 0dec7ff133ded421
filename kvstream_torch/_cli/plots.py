"""The commands' pictures. matplotlib is an extra, and loads only for --plot."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .._base.files import atomic_write, check_writable

_KINDS = (".png", ".svg", ".pdf")


def check(path: str | None) -> None:
    """Refuses a plot that could not be made, before the work that it would show."""
    if path is None:
        return
    if not find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib; run: pip install matplotlib")
    if Path(path).suffix.lower() not in _KINDS:
        raise ValueError(f"--plot {path} must end in {', '.join(_KINDS)}")
    check_writable(path)


def draw_sweep(sweep: dict[str, Any], path: str) -> None:
    sizes, layers = sweep["resident"], sweep["clock_miss_pct_by_layer"]
    with _panels(path, 2) as (policies, by_layer):
        for name, rates in sweep["miss_pct"].items():
            if "@" not in name:
                style = {"color": "black", "linestyle": "--"} if name == "oracle" else {}
                policies.plot(sizes, rates, marker=".", label=name.lstrip("_"), **style)
        tried = list(zip(*(r for name, r in sweep["miss_pct"].items() if "@" in name), strict=True))
        band = list(map(min, tried)), list(map(max, tried))
        policies.fill_between(sizes, *band, color="C2", alpha=0.15, label="lrfu, other half-lives")
        policies.axhline(sweep["compulsory_pct"], color="grey", linestyle=":", label="compulsory")
        policies.set(title="By policy", xlabel="resident cells in a pool", ylabel="misses, %")
        _scale_axes(policies, sizes)
        for index in range(0, len(sizes), 3):
            rates = [layer[index] for layer in layers.values()]
            by_layer.plot(
                list(map(int, layers)), rates, marker=".", label=f"{sizes[index]:,} cells"
            )
        by_layer.set(title="By layer, under clock", xlabel="layer", ylabel="misses, %")
        by_layer.set_ylim(bottom=0)
        by_layer.xaxis.get_major_locator().set_params(integer=True)
        by_layer.legend()


def draw_bench(result: dict[str, Any], path: str) -> None:
    rows = [row for row in result["rows"] if not row["skipped"]]
    panels = (("ms_per_token", 1, "ms a token"), ("device_bytes", 2**20, "MiB on the device"))
    if "total_s" in result["rows"][0]:
        panels = (panels[0], ("first_token_s", 1, "seconds to the first token"))
    with _panels(path, 2, f"{result['subject']}, {result['dtype']}; {result['hardware']}") as axes:
        if result["floor_ms"]:
            axes[0].axhline(result["floor_ms"], color="grey", linestyle=":", label="empty context")
        for panel, (key, unit, label) in zip(axes, panels, strict=True):
            for name in dict.fromkeys(row["cache"] for row in rows):
                own = [row for row in rows if row["cache"] == name]
                values = [row[key] / unit for row in own]
                panel.plot([row["context"] for row in own], values, marker="o", label=name)
            panel.set(xlabel="context, tokens", ylabel=label)
            _scale_axes(panel, sorted({row["context"] for row in rows}))


def draw_eval(result: dict[str, Any], path: str) -> None:
    rows = result["settings"]
    panels = {
        "KL from dense attention": [row["kl"] for row in rows],
        "misses, %": [
            0 if row["hit_rate"] is None else 100 * (1 - row["hit_rate"]) for row in rows
        ],
        "MiB on the device": [row["device_bytes"] / 2**20 for row in rows],
    }
    with _panels(path, 3, f"{result['model']} at {result['context']:,} tokens") as axes:
        for panel, (label, values) in zip(axes, panels.items(), strict=True):
            panel.barh(range(len(rows)), values)
            names = [row["label"] if panel is axes[0] else "" for row in rows]
            panel.set_yticks(range(len(rows)), names)
            panel.set(xlabel=label)
            panel.invert_yaxis()


def _scale_axes(panel: Any, ticks: list[int]) -> None:
    """Sizes are logarithmic, and so are values that span more than a factor of ten."""
    panel.set(xscale="log")
    panel.set_xticks(ticks, [f"{tick:,}" for tick in ticks], fontsize=8)
    panel.set_xticks([], minor=True)
    if panel.dataLim.ymax > 10 * panel.dataLim.ymin:
        panel.set(yscale="log")
        panel.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.set_yticks([], minor=True)
    panel.legend()


@contextmanager
def _panels(path: str, count: int, title: str = "") -> Iterator[Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle(title, parse_math=False)
    yield figure.subplots(1, count)
    for panel in figure.axes:
        panel.grid(alpha=0.25)
    with atomic_write(path) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=100)
