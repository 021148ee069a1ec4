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


def usage_snippet(steps: int, classes: Classes | None, null_class: int | str | None = None, **keywords: Any) -> str:
    labels = {"class_labels": classes.in_turn([0])[0]} if classes else {}
    null = "" if null_class is None else f"pipe.null_class = {_literal(null_class)}\n"
    loading = f"from ddim_ext import GeneralizedDDIMPipeline\n\npipe = GeneralizedDDIMPipeline.{THIS_FOLDER}\n"
    return loading + null + _call(steps, labels | keywords)


def plain_snippet(steps: int, classes: Classes | None, is_latent: bool) -> str:
    """With diffusers alone, whose pipelines cannot pass a class label."""
    loading = f"from diffusers import DiffusionPipeline\n\npipe = DiffusionPipeline.{THIS_FOLDER}\n"
    if classes is None:
        return loading + _call(steps, {})
    output = "output = pipe.unet(pipe.scheduler.scale_model_input(sample, t), t, label).sample"
    decode = "sample = pipe.vqvae.decode(sample / pipe.vqvae.config.scaling_factor).sample\n" * is_latent
    return f"""import torch
{loading}config, label = pipe.unet.config, torch.tensor([0])  # a row of the table of classes
size = [config.sample_size] * 2 if isinstance(config.sample_size, int) else config.sample_size
pipe.scheduler.set_timesteps({steps})
sample = torch.randn(1, config.in_channels, *size) * pipe.scheduler.init_noise_sigma
for t in pipe.scheduler.timesteps:
    with torch.no_grad():
        {output}
    sample = pipe.scheduler.step(output, t, sample).prev_sample
{decode}image = (sample.detach() / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).numpy()
pipe.numpy_to_pil(image)[0].save("image.png")"""


def stock_snippet(base: Checkpoint, steps: int, keywords: Mapping[str, Any]) -> str:
    """A calibration in the stock pipeline that it was fitted to."""
    return (
        "from diffusers import DiffusionPipeline\nfrom ddim_ext import CalibratedScheduler\n\n"
        f"pipe = DiffusionPipeline.from_pretrained({_literal(public_name(base.name))})\n"
        f"pipe.scheduler = CalibratedScheduler.{THIS_FOLDER}\n{_call(steps, keywords)}"
    )


def _call(steps: int, keywords: Mapping[str, Any]) -> str:
    listed = "".join(f", {name}={_literal(value)}" for name, value in keywords.items())
    return f'pipe(num_inference_steps={steps}{listed}).images[0].save("image.png")'


def _literal(value: Any) -> str:
    """Python that cannot end its code block, or be taken for the folder's own name."""
    return repr(value).replace("`", r"\x60").replace('(".")', r"(\x22.\x22)")


def card_for_repo(card: bytes, repo_id: str, has_model: bool) -> bytes:
    """A folder's card, with a snippet that runs from the Hub. Without a model there, it loads the scheduler alone."""
    by_id = THIS_FOLDER.replace(".", repo_id).encode()
    if has_model or b"CalibratedScheduler." in card:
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
    plain_usage: str | None = None,
    classes: Classes | None = None,
    is_text_to_image: bool = False,
    recipe: Mapping[str, Any],
    figures: Sequence[Mapping[str, Any]],
    method: str,
) -> None:
    """Write `README.md`. `method` says how the `figures` were measured."""
    licence = _licence_of(base)
    data = ModelCardData(
        library_name="diffusers",
        # The Hub has no task for class-conditional generation.
        pipeline_tag="other" if classes else "text-to-image" if is_text_to_image else "unconditional-image-generation",
        tags=["ddim-ext", *["class-conditional-image-generation"] * bool(classes)],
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
        *[f"With diffusers alone:\n\n```python\n{plain_usage}\n```"] * bool(plain_usage),
        *([f"## Classes\n\n{markdown_table(_class_rows(classes))}"] if classes and classes.names else []),
        f"## Measured\n\n{markdown_table(figures)}\n{method}",
        f"## Recipe\n\n{markdown_table(settings)}",
    ]
    write_text(folder / "README.md", str(ModelCard("\n\n".join(sections))))


def _class_rows(classes: Classes) -> list[dict[str, Any]]:
    pairs = enumerate(zip(classes.numbers, classes.names or (), strict=False))
    rows: list[dict[str, Any]] = [{"row": row, "number": number, "name": name} for row, (number, name) in pairs]
    return rows + [{"row": classes.null_row, "name": "(the null class)"}] * (classes.null_row == len(classes))


def _licence_of(base: Checkpoint | None) -> str | None:
    try:
        licence = base and ModelCard(
            (base.folder / "README.md").read_text("utf-8-sig"), ignore_metadata_errors=True
        ).data.get("license")
    except OSError, ValueError, yaml.YAMLError:
        return None
    return licence if isinstance(licence, str) else None
