"""Model cards, which name no local path and keep users' text as text."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData

from ddim_ext.io.reports import markdown_table, markdown_text
from ddim_ext.io.storage import write_text
from ddim_ext.models.checkpoints import Checkpoint, is_hub_id
from ddim_ext.models.classes import Classes

# A snippet loads the folder that its card is in. `push` puts the repository's id here.
THIS_FOLDER = 'from_pretrained(".")'
CARD_PICTURE = "samples.png"


def public_name(source: str | Path) -> str:
    """A Hub id whole, or the last part of a local path."""
    return str(source) if is_hub_id(source) else Path(source).expanduser().resolve().name


def usage_snippet(steps: int, classes: Classes | None, plain: bool) -> str:
    """`plain` asks for diffusers alone, whose pipelines cannot pass a class label."""
    module, name = (
        ("diffusers", "DiffusionPipeline") if plain and not classes else ("ddim_ext", "GeneralizedDDIMPipeline")
    )
    labels = f", class_labels={classes.numbers[0]}" if classes else ""
    return (
        f"from {module} import {name}\n\npipe = {name}.{THIS_FOLDER}\n"
        f'pipe(num_inference_steps={steps}{labels}).images[0].save("image.png")'
    )


def card_for_repo(card: bytes, repo_id: str, has_model: bool) -> bytes:
    """A folder's card, with a snippet that runs from the Hub. Without a model there, it loads the scheduler alone."""
    by_id = THIS_FOLDER.replace(".", repo_id).encode()
    if has_model:
        return card.replace(THIS_FOLDER.encode(), by_id)
    snippet = (
        b"from ddim_ext import CalibratedScheduler\n\n"
        b"# Assign this to `pipe.scheduler`, in a pipeline of the model that it was fitted to.\n"
        b"scheduler = CalibratedScheduler." + by_id + b"\n"
    )
    return re.sub(rb"(?<=```python)[^`]*" + re.escape(THIS_FOLDER.encode()) + rb"[^`]*", b"\n" + snippet, card)


def write_card(
    folder: Path,
    *,
    title: str,
    base: Checkpoint | None,
    dataset: str | None,
    usage: str,
    recipe: Mapping[str, Any],
    figures: Sequence[Mapping[str, Any]],
    method: str,
) -> None:
    """Write `README.md`. `method` says how the `figures` were measured."""
    licence = _licence_of(base)
    data = ModelCardData(
        library_name="diffusers",
        pipeline_tag="unconditional-image-generation",
        tags=["ddim-ext"],
        license=licence,
        base_model=base.name if base and not base.is_local else None,
        datasets=[dataset] if dataset and is_hub_id(dataset) else None,
    )
    origin = {
        "base model": base and public_name(base.name),
        "its licence": base and (licence or "not stated"),
        "data": public_name(dataset) if dataset else "none",
    }
    stated = {key: f"{each:.4g}" if isinstance(each, float) else each for key, each in (origin | dict(recipe)).items()}
    settings = [{"setting": key, "value": value} for key, value in stated.items() if value is not None]
    sections = [
        f"---\n{data.to_yaml()}\n---",
        f"# {markdown_text(title)}",
        f"![Samples]({CARD_PICTURE})",
        f"## Use\n\n```python\n{usage}\n```",
        f"## Measured\n\n{markdown_table(figures)}\n{method}",
        f"## Recipe\n\n{markdown_table(settings)}",
    ]
    write_text(folder / "README.md", str(ModelCard("\n\n".join(sections))))


def _licence_of(base: Checkpoint | None) -> str | None:
    try:
        licence = base and ModelCard(
            (base.folder / "README.md").read_text("utf-8-sig"), ignore_metadata_errors=True
        ).data.get("license")
    except (OSError, ValueError, yaml.YAMLError):
        return None
    return licence if isinstance(licence, str) else None
