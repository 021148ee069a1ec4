"""The time to write images at equal FID and KID: samplers of ours, against the best stock scheduler on each peer.

All take turns on the same noises, and their images are scored. Run it on an otherwise idle machine.

python benchmarks/headline.py google/ddpm-cifar10-32 uoft-cs/cifar10 --samplers out/four-calls --one_off_seconds 600
"""

import multiprocessing
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import peers
import torch
import tyro
from PIL import Image
from tyro.conf import Positional

from ddim_ext.core.noise import draw_noise, generators_for
from ddim_ext.evaluation.cells import differences
from ddim_ext.evaluation.scoring import Scorer
from ddim_ext.io import pixels
from ddim_ext.io.numbered import image_path, write_missing
from ddim_ext.io.reports import markdown_table
from ddim_ext.options import FeatureOptions, SamplerOptions
from ddim_ext.runtime.processes import Processes
from ddim_ext.samplers.opening import open_unet_sampler

SEED = 2028  # nothing was fitted or chosen on it
STOCK = "stock, float32"
_TURN = 48 * max(1, torch.get_num_threads() // 2)  # images, which fill every peer's batches


def ours(model: str):
    """Each loader gives a function that writes these images into a folder. This one is `ddim-ext sample`'s."""
    processes = Processes("cpu")
    sampler = open_unet_sampler(model, SamplerOptions(seed=SEED), processes.device)
    return lambda folder, indices: write_missing(folder, processes, indices.stop, "ours", sampler.images)


def peer(shape, load, *arguments):
    make = load(*arguments)

    def write(folder, indices):
        samples = make(draw_noise(generators_for(SEED, indices), shape))
        for index, image in zip(indices, pixels.quantize((samples / 2 + 0.5).clamp(0, 1)), strict=True):
            pixels.to_pil(image).save(image_path(folder, index))

    return write


def one_turn(load) -> None:
    with tempfile.TemporaryDirectory() as folder:
        load()(Path(folder), range(_TURN))


def seconds_of(work, *arguments) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def in_new_process(*arguments) -> None:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(*arguments)


def score(scorer: Scorer, folder: Path, count: int):
    def read(indices):
        yield indices, [pixels.to_pixels(Image.open(image_path(folder, index))) for index in indices]

    scores, detail = scorer.score_in_detail(read, count)
    return detail, {"fid": scores.fid, "fid_standard_error": scores.fid_standard_error} | {
        "kid": scores.kid,
        "kid_standard_error": scores.kid_standard_error,
    }


def main(
    model: Positional[str],
    reference: Positional[str],
    samplers: tuple[str, ...],
    one_off_seconds: tuple[float, ...],
    stock_scheduler: str = "UniPCMultistepScheduler:solver_order=3,use_karras_sigmas=true",
    stock_calls: int = 10,
    num_images: int = 1000,
    inception_weights: Path | None = None,
    output_dir: Path = Path("out/headline"),
) -> None:
    """`samplers` are calibrations or students, and `one_off_seconds` the time that it took to make each."""
    output_dir.mkdir(parents=True)
    shape, stock = (
        open_unet_sampler(model, SamplerOptions(precision="fp32"), torch.device("cpu")).sample_shape,
        (model, stock_scheduler, stock_calls),
    )
    loaders = {STOCK: partial(peer, shape, peers.stock, *stock, torch.float32)}
    if peers.HAS_BFLOAT16:
        loaders["stock, bfloat16"] = partial(peer, shape, peers.stock, *stock, torch.bfloat16)
    one_off = dict.fromkeys(loaders, 0.0) | dict(zip(samplers, one_off_seconds, strict=True))
    for name, int8 in (("OpenVINO", False), ("OpenVINO, 8 bits", True)):
        file = output_dir / f"{name}.xml"
        one_off[name] = seconds_of(peers.convert_for_openvino, *stock, file, int8)
        loaders[name] = partial(peer, shape, peers.on_openvino, *stock, file)
    others, loaders = list(loaders), loaders | {name: partial(ours, name) for name in samplers}

    folders = {name: output_dir / str(index) for index, name in enumerate(loaders)}
    writers, seconds, turns = {name: load() for name, load in loaders.items()}, Counter(), -(-num_images // _TURN)
    for folder in folders.values():
        folder.mkdir()
    for first in range(0, turns * _TURN, _TURN):
        for name, write in writers.items():  # in turns, so that a slow spell hits all
            seconds[name] += seconds_of(write, folders[name], range(first, first + _TURN)) / (turns * _TURN)
    del writers
    cold = {
        name: seconds_of(in_new_process, one_turn, [load]) - _TURN * seconds[name] for name, load in loaders.items()
    }

    fastest, rows = min(others, key=seconds.get), []
    for name in loaders:
        row = {
            "sampler": name,
            "seconds": num_images * seconds[name],
            "cold start": cold[name],
            "one-off": one_off[name],
        }
        for label, rival in (("stock", STOCK), ("the fastest peer", fastest)):
            saved, cost = seconds[rival] - seconds[name], one_off[name] - one_off[rival]
            row[f"times sooner than {label}"] = seconds[rival] / seconds[name]
            row[f"images to repay against {label}"] = round(max(0, cost) / saved) if saved > 0 else None
        rows.append(row)
    print(markdown_table(rows), flush=True)

    scorer = Scorer(reference, FeatureOptions(inception_weights=inception_weights), Processes("cpu"))
    scores = {name: score(scorer, folder, num_images) for name, folder in folders.items()}
    print(
        markdown_table(
            [
                {"sampler": name} | each[1] | differences(each, scores[STOCK], num_images)
                for name, each in scores.items()
            ]
        )
    )


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
