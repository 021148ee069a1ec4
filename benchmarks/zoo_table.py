"""Every default sampler on every model of the zoo, beside the stock ones. A stopped run goes on from its folder.

python benchmarks/zoo_table.py zalando-datasets/fashion_mnist uoft-cs/cifar10 [--names latent policy ...]
"""

import json
import math
import statistics
from pathlib import Path

import torch
import tyro
import zoo
from matplotlib.figure import Figure
from train_zoo import garments
from zoo_networks import MODES, nearest_demonstrations

from ddim_ext import GeneralizedDDIMScheduler
from ddim_ext.core.metrics import kernel_distance
from ddim_ext.data.sources import open_images
from ddim_ext.evaluation.features import Inception
from ddim_ext.io import pixels
from ddim_ext.io.reports import labelled_rows, markdown_table
from ddim_ext.schedulers.stock import strong_stock_schedulers

SEED = 2027  # nothing was tuned on it
COUNTS = (5, 10, 20)
_PICTURES, _REAL_IMAGES = 10, 4000
_ANY_SIZE = ("epsilon-linear", "epsilon-cosine", "v-conditional", "latent", "flow-unet", "edm")


def to_pixels(pictures):
    return pixels.quantize((pictures / 2 + 0.5).clamp(0, 1).nan_to_num())


def distance_to_data(name, model, fashion_mnist, cifar10, inception_weights):
    """A function from samples to their distance from the data × 1000, and its standard error."""
    if name == "policy":

        def of_actions(actions):
            distances, modes = nearest_demonstrations(actions, model.conditions(len(actions), SEED)["obs"])
            rarest = min((modes == mode).float().mean().item() for mode in MODES)
            return 1000 * distances.mean().item(), 1000 * distances.std().item() / len(actions) ** 0.5, rarest

        return of_actions
    if model.decode is None:
        return None
    if name == "cifar-flow":
        inception = Inception(inception_weights, torch.device("cpu"))
        real = inception(open_images(cifar10).batch(range(_REAL_IMAGES), model.shape))
        features = lambda pictures: inception(to_pixels(pictures))  # noqa: E731
    else:
        features = zoo.judge().features
        real = features(garments(fashion_mnist, 16, "test")[0][:_REAL_IMAGES])
    return lambda samples: [1000 * each for each in kernel_distance(features(model.decode(samples).clamp(-1, 1)), real)]


def draw(model, shown, path):
    if model.decode is not None:
        labelled_rows({label: to_pixels(model.decode(rows[:_PICTURES])) for label, rows in shown.items()}).save(path)
    elif len(model.shape) == 2:
        figure = Figure(figsize=(16, 3 * math.ceil(len(shown) / 4)), layout="constrained")
        for index, (label, actions) in enumerate(shown.items(), 1):
            figure.add_subplot(math.ceil(len(shown) / 4), 4, index, title=label).plot(*actions[:40].permute(2, 1, 0))
        figure.savefig(path, dpi=60)


def stock_errors(model, steps, converged, shape=None):
    errors = {}
    for name, scheduler in strong_stock_schedulers(model.ode()).items():
        try:
            errors[name] = model.error(model.sample(scheduler, steps, len(converged), SEED, shape), converged)
        except AssertionError, IndexError, torch.linalg.LinAlgError:  # a Karras grid that repeats its timesteps
            continue
    return errors


def ratios_at_other_sizes(model, calibrated, steps, count):
    """The calibration's error over the default solver's."""
    channels, height, width = model.shape
    for factors in ((0.5, 1), (1, 1.5), (1.5, 0.5), (2, 2)):
        shape = channels, int(height * factors[0]), int(width * factors[1])
        converged = model.converged(count // 2, SEED, shape)
        ours, ode = (model.sample(each, steps, len(converged), SEED, shape) for each in (calibrated, model.ode()))
        yield "{} × {}".format(*factors), model.error(ours, converged) / model.error(ode, converged)


@torch.no_grad()
def measure(name, distance, model, num_errors, num_samples, picture):
    converged, ode = model.converged(num_errors, SEED), model.ode()
    plain = next(iter(strong_stock_schedulers(ode).values()))
    ddim = GeneralizedDDIMScheduler.from_config(model.scheduler.config)
    result, shown = {"error": {}, "distance": {}, "reports": {}}, {"converged": converged}
    for steps in (4, *COUNTS) if name == "policy" else COUNTS:
        ours = {"ODE": ode}
        if steps < COUNTS[-1]:
            ours["calibrated"] = model.calibrate(steps)
            result["reports"][steps] = ours["calibrated"].report[0]
        errors = {
            label: model.error(model.sample(each, steps, num_errors, SEED), converged) for label, each in ours.items()
        }
        if steps in COUNTS[:2]:
            stock = stock_errors(model, steps, converged)
            errors |= {"best stock": min(stock.values()), "which": min(stock, key=stock.get)}
        result["error"][steps], result["distance"][steps] = errors, {}
        # For flow and EDM models our DDIM is stock Euler, which a test shows.
        for label, each in ({"stock": plain} | ({"DDIM": ddim} if hasattr(ddim, "betas") else {}) | ours).items():
            if distance is not None:
                samples = shown[f"{label}, {steps} calls"] = model.sample(each, steps, num_samples, SEED)
                result["distance"][steps][label] = distance(samples)
        if steps == COUNTS[0] and name in _ANY_SIZE:
            result["other sizes"] = dict(ratios_at_other_sizes(model, ours["calibrated"], steps, num_errors))
    draw(model, shown, picture)
    return result


def error_rows(results):
    rows = []
    for name, result in results.items():
        five, ten = result["error"]["5"], result["error"]["10"]
        rows.append(
            {"model": name, "best stock, 5": five["best stock"], "best stock, 10": ten["best stock"]}
            | {"ODE / stock, 5": five["ODE"] / five["best stock"], "ODE / stock, 10": ten["ODE"] / ten["best stock"]}
            | {"calibrated 5 / stock 10": five["calibrated"] / ten["best stock"]}
        )
    ratios = {key: statistics.geometric_mean(row[key] for row in rows) for key in rows[0] if "/" in key}
    return [*rows, {"model": "geometric mean"} | ratios]


def distance_rows(results):
    for name, result in results.items():
        for steps, found in result["distance"].items():
            if found:
                stock, error, *_ = found["stock"]
                ours = {label: each for label, each in found.items() if label != "stock"}
                yield (
                    {"model": name, "calls": int(steps), "stock": stock, "its standard error": error}
                    | {label: ours[label][0] if label in ours else None for label in ("DDIM", "ODE", "calibrated")}
                    | {"further than stock": ", ".join(label for label in ours if ours[label][0] > stock + error)}
                    | {"rarest mode": min(each[2] for each in ours.values()) if name == "policy" else None}
                )


def main(
    fashion_mnist: tyro.conf.Positional[str],
    cifar10: tyro.conf.Positional[str],
    names: tuple[str, ...] = tuple(zoo.MODELS),
    num_errors: int = 64,
    num_samples: int = 640,
    inception_weights: Path | None = None,
    output_dir: Path = Path("out/zoo"),
) -> None:
    output_dir.mkdir(parents=True, exist_ok=True)
    for name in names:
        if not (path := output_dir / f"{name}.json").exists():
            with torch.no_grad():
                model = zoo.MODELS[name]()
                distance = distance_to_data(name, model, fashion_mnist, cifar10, inception_weights)
            result = measure(name, distance, model, num_errors, num_samples, path.with_suffix(".png"))
            path.write_text(json.dumps(result, indent=1))
    results = {name: json.loads((output_dir / f"{name}.json").read_text()) for name in names}
    print(markdown_table(error_rows(results)))
    if rows := [{"model": name} | each["other sizes"] for name, each in results.items() if "other sizes" in each]:
        print(markdown_table(rows))
    if rows := list(distance_rows(results)):
        print(markdown_table(rows))


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
