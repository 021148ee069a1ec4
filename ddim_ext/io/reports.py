"""Tables, plots and labelled pictures. Users' text stays text in each."""

import base64
import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ddim_ext.io import pixels
from ddim_ext.io.storage import atomic

type Curves = Mapping[str, Sequence[tuple[float, float]]]

_ERROR = "_standard_error"
# A bracket or a star after a line's end would be read as that one's argument.
_LATEX = str.maketrans(
    {each: f"\\{each}" for each in "&%$#_{}"}
    | {each: f"{{{each}}}" for each in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def markdown_text(value: object) -> str:
    """`value` on one line, with nothing that Markdown or HTML would act on."""
    return re.sub(r"([\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(str(value).split()))


def _lines(rows: Sequence[Mapping[str, Any]], cell: Callable[[Any], Any]) -> list[list[Any]]:
    names = list(dict.fromkeys(name for row in rows for name in row))
    return [names, *([cell(row.get(name)) for name in names] for row in rows)]


def _printed(rows: Sequence[Mapping[str, Any]], text: Callable[[Any], str], plus_minus: str) -> list[list[str]]:
    """The lines of a table for people, with each standard error beside its figure."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.3g}" if abs(value) < 10 else f"{value:.1f}"
        return "" if value is None else text(value)

    def joined(row: Mapping[str, Any]) -> dict[str, str]:
        errors = {name: row[f"{name}{_ERROR}"] for name in row if f"{name}{_ERROR}" in row}
        return {
            text(name): cell(value)
            + ("" if errors.get(name) is None else f" {plus_minus} {cell(float(f'{errors[name]:.2g}'))}")
            for name, value in row.items()
            if not (name.endswith(_ERROR) and name.removesuffix(_ERROR) in errors)
        }

    return _lines(list(map(joined, rows)), lambda value: value or "")


def markdown_table(rows: Sequence[Mapping[str, Any]]) -> str:
    header, *lines = _printed(rows, markdown_text, "±")
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines])


def latex_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """A `tabular`, which needs no package."""
    header, *lines = _printed(rows, _latex_text, r"$\pm$")
    head, *body = (" & ".join(line) + r" \\" for line in [header, *lines])
    return "\n".join(
        [
            rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
            r"\hline",
            head,
            r"\hline",
            *body,
            r"\hline",
            r"\end{tabular}",
            "",
        ]
    )


def _latex_text(value: object) -> str:
    return " ".join(str(value).split()).translate(_LATEX)


def csv_table(rows: Sequence[Mapping[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        # A spreadsheet would run these as formulas.
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(_lines(rows, cell))
    return text.getvalue()


def write_plot(path: Path, x_label: str, panels: Mapping[str, Curves], log_x: bool = True) -> None:
    """One panel for each measure, on a logarithmic scale, with one named curve for each series."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    legend_rows = max(map(len, panels.values())) / len(panels)
    figure = Figure(figsize=(max(7, 5 * len(panels)), 4 + 0.18 * legend_rows), layout="constrained")
    for axes, (measure, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for index, (name, points) in enumerate(curves.items()):
            label = " " + name.replace("$", r"\$")  # Matplotlib reads $ as mathematics and hides a leading _
            style = ("o" if len(points) < 20 else "") + ("-", "--", ":")[index // 10 % 3]  # there are ten colours
            axes.plot(*zip(*sorted(points), strict=True), style, label=label)
        axes.set(xlabel=x_label, ylabel=measure, xscale="log" if log_x else "linear", yscale="log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
        if log_x:
            axes.set_xticks(sorted({x for points in curves.values() for x, _ in points}))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(panels), fontsize=8
    )
    with atomic(path) as partial:
        figure.savefig(partial, format="png", dpi=100)


def labelled_rows(rows: Mapping[str, Sequence[Tensor] | Tensor]) -> Image.Image:
    """Rows of uint8 images, each under its label."""
    strips = {label: pixels.tile([row]) for label, row in rows.items()}
    font, caption = ImageFont.load_default(13), 20
    width = max(max(strip.width, int(font.getlength(label)) + 4) for label, strip in strips.items())
    sheet = Image.new("RGB", (width, sum(strip.height + caption for strip in strips.values())), "white")
    top = 0
    for label, strip in strips.items():
        ImageDraw.Draw(sheet).text((2, top + 3), label, "black", font)
        sheet.paste(strip, (0, top + caption))
        top += caption + strip.height
    return sheet


def as_svg(sheet: Image.Image) -> str:
    """For a sheet among samples, where FID tools would count a PNG or a JPEG as one of them."""
    sheet.save(encoded := io.BytesIO(), format="png")
    size, data = f'width="{sheet.width}" height="{sheet.height}"', base64.b64encode(encoded.getvalue()).decode()
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}><image {size} href="data:image/png;base64,{data}"/></svg>\n'
