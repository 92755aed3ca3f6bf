"""The arms of an experiment side by side, as a table and as a picture."""

from dataclasses import dataclass
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from core.files import atomic_write
from core.tails import Tails


@dataclass(frozen=True)
class Arm:
    name: str
    history: list[dict[str, float]]  # each entry has `step`, and `loss` or `val_loss`
    tails: dict[str, Tails]


def table(arms: list[Arm]) -> str:
    """Markdown, padded so that it also reads well in a terminal."""
    columns = [["tensor", *arms[0].tails]]
    columns += [[f"kurtosis, {arm.name}", *(f"{t.kurtosis:.3f}" for t in arm.tails.values())] for arm in arms]
    columns += [[f"skew, {arm.name}", *(f"{t.skew:.3f}" for t in arm.tails.values())] for arm in arms]
    padded = []
    for index, column in enumerate(columns):
        width = max(map(len, column))
        header, *cells = (cell.rjust(width) if index else cell.ljust(width) for cell in column)
        padded.append([header, ":".rjust(width, "-") if index else "-" * width, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*padded, strict=True))


def plot(arms: list[Arm], path: Path) -> None:
    figure = Figure(figsize=(11, max(4.5, 0.2 * len(arms[0].tails))), layout="constrained")
    losses, kurtosis = figure.subplots(1, 2)
    _plot_losses(losses, arms)
    _plot_kurtosis(kurtosis, arms)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=100)


def _plot_losses(axes: Axes, arms: list[Arm]) -> None:
    for index, arm in enumerate(arms):
        for key, label, style in (("loss", "training", "-"), ("val_loss", "validation", "o--")):
            entries = [entry for entry in arm.history if key in entry]
            steps, values = [entry["step"] for entry in entries], [entry[key] for entry in entries]
            axes.plot(steps, values, style, color=f"C{index}", alpha=0.7, markersize=4, label=f"{arm.name}, {label}")
    axes.set(title="Loss", xlabel="step", ylabel="nats per token")
    axes.legend()


def _plot_kurtosis(axes: Axes, arms: list[Arm]) -> None:
    names, height = list(arms[0].tails), 0.8 / len(arms)
    for index, arm in enumerate(arms):
        rows = [row - 0.4 + index * height for row in range(len(names))]
        axes.barh(rows, [tails.kurtosis for tails in arm.tails.values()], height, align="edge", label=arm.name)
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.invert_yaxis()
    if axes.get_xlim()[1] > 20:  # after long training, a few tensors dwarf the rest
        axes.set_xscale("symlog")
    axes.set(title="Excess kurtosis", xlabel="0 is a normal distribution")
    axes.legend()
