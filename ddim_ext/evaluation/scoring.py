"""Statistics of an image set, streamed and cached, and its scores against a reference."""

import hashlib
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import cached_assets_path
from torch import Tensor

from ddim_ext import checks
from ddim_ext.core import metrics
from ddim_ext.data.images import ImageSet
from ddim_ext.data.sources import open_images
from ddim_ext.evaluation.features import load_extractor
from ddim_ext.io.shards import CachedParts, key_of
from ddim_ext.io.storage import read_tensors, write_tensors
from ddim_ext.options import FeatureOptions
from ddim_ext.runtime.processes import Processes

type Batches = Iterable[tuple[Sequence[int], Sequence[Tensor] | Tensor]]
type Source = Callable[[Sequence[int]], Batches]  # the uint8 images of these indices


@dataclass
class Statistics:
    mean: Tensor
    covariance: Tensor
    subset: Tensor | None = None
    count: int | None = None


@dataclass
class Scores:
    """KID, precision and recall are None against an `.npz` reference, which has no features to pair."""

    fid: float
    fid_standard_error: float
    kid: float | None
    kid_standard_error: float | None
    precision: float | None
    recall: float | None
    num_samples: int | None
    num_reference: int | None
    protocol: dict[str, Any]

    def __str__(self) -> str:
        lines = [f"FID         {self.fid:.2f} ± {self.fid_standard_error:.2f}"]
        if self.kid is not None and self.kid_standard_error is not None:
            lines.append(f"KID × 1000  {1000 * self.kid:.2f} ± {1000 * self.kid_standard_error:.2f}")
            lines += [f"precision   {self.precision:.3f}", f"recall      {self.recall:.3f}"]
        against = "saved statistics" if self.num_reference is None else f"{self.num_reference} reference images"
        lines.append(f"{self.num_samples} samples against {against}, on {self.protocol['features']} features.")
        return "\n".join([*lines, "FID falls as samples are added, so compare equal counts only."])


def require_enough(what: object, count: int) -> None:
    if count < 2:
        raise ValueError(f"{what} has {count} image, and a covariance needs at least 2")


def holds_statistics(reference: str | Path) -> bool:
    """An `.npz` file may hold images instead."""
    path = Path(reference).expanduser()
    if path.suffix.lower() != ".npz":
        return False
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as arrays:
        return not {"mu.npy", "sigma.npy"}.isdisjoint(arrays.namelist())
    return True  # and reading them will say what is wrong


class Scorer:
    """Scores sets of images against one reference, which passes through the network once and is then cached."""

    def __init__(self, reference: str | ImageSet, options: FeatureOptions, processes: Processes) -> None:
        self._processes, self._subset_size = processes, options.subset_size
        is_saved = not isinstance(reference, ImageSet) and holds_statistics(reference)
        if is_saved:
            self._reference = _read_npz(Path(str(reference)).expanduser())
            content = hashlib.sha256(self._reference.covariance.numpy().tobytes()).hexdigest()[:32]
        else:
            images = reference if isinstance(reference, ImageSet) else open_images(reference, options)
            require_enough(images.source, len(images))
            content = images.survey().digest
            images.announce()
        self._extractor = load_extractor(options, processes.device)
        self.protocol = {**self._extractor.protocol, "subset_size": options.subset_size, "reference": content}
        if not is_saved:
            self._reference = self._cached_statistics(images)
        elif len(self._reference.mean) != self._extractor.width:
            widths = f"{len(self._reference.mean)} features, and {options.features} gives {self._extractor.width}"
            raise ValueError(f"{reference} has statistics of {widths}")

    def source_of(self, images: ImageSet, count: int) -> Source:
        """`count` of the images: a random choice, because folders are often sorted by class."""
        chosen, size = _random_subset(len(images), count), 4 * self._extractor.batch_size

        def read(indices: Sequence[int]) -> Batches:
            for batch in batched(indices, size, strict=False):
                yield batch, [images.pixels(chosen[index]) for index in batch]

        return read

    def score(self, source: Source, count: int, identity: Any = None) -> Scores:
        """Score `count` images. Given an `identity` that decides them, a stopped call goes on where it was."""
        with self._saving_progress(identity, count) as parts:
            return self._compare(self._statistics(source, count, parts, "samples"), count)[0]

    def score_in_detail(self, source: Source, count: int) -> tuple[Scores, dict[str, Tensor]]:
        """Also what each image adds to FID and KID, by which two samplers on the same noises are compared."""
        return self._compare(self._statistics(source, count, None, "samples"), count)

    def _saving_progress(self, identity: Any, count: int) -> AbstractContextManager[CachedParts | None]:
        return nullcontext() if identity is None else CachedParts([identity, count, self._extractor.protocol])

    def _compare(self, ours: Statistics, count: int) -> tuple[Scores, dict[str, Tensor]]:
        theirs = self._reference
        assert ours.subset is not None
        fid, influences = metrics.frechet_distance(
            ours.mean, ours.covariance, theirs.mean, theirs.covariance, ours.subset
        )
        fid_error, detail = metrics.standard_error(influences, count) or 0.0, {"fid_influences": influences}
        if theirs.subset is None:
            return Scores(fid, fid_error, None, None, None, None, count, None, self.protocol), detail
        detail["kid_shares"], detail["reference_shares"] = shares = metrics.kernel_shares(ours.subset, theirs.subset)
        kid, kid_error = metrics.sum_of_shares(*shares)
        precision, recall = metrics.coverage(ours.subset, theirs.subset), metrics.coverage(theirs.subset, ours.subset)
        return Scores(fid, fid_error, kid, kid_error, precision, recall, count, theirs.count, self.protocol), detail

    def _cached_statistics(self, images: ImageSet) -> Statistics:
        key = key_of([checks.FORMAT_VERSION, self.protocol])
        path = cached_assets_path("ddim-ext", "statistics") / f"{key}.safetensors"
        # Machines may have separate caches, and all must agree on whether to compute.
        if not self._processes.any(not path.exists()):
            return Statistics(**read_tensors(path)[0], count=len(images))
        with self._saving_progress(key, len(images)) as parts:
            found = self._statistics(self.source_of(images, len(images)), len(images), parts, "reference")
            write_tensors(path, {name: value for name, value in vars(found).items() if name != "count"}, self.protocol)
        return found

    def _statistics(self, source: Source, count: int, parts: CachedParts | None, description: str) -> Statistics:
        width, processes = self._extractor.width, self._processes
        device = processes.device if processes.device.type == "cuda" else "cpu"  # MPS has no float64
        total = torch.zeros(width, dtype=torch.float64, device=device)
        outer_total = torch.zeros(width, width, dtype=torch.float64, device=device)
        slots = {index: slot for slot, index in enumerate(_random_subset(count, self._subset_size))}
        subset = torch.zeros(len(slots), width, device=device)

        def extract(indices: Sequence[int]) -> Iterator[tuple[Sequence[int], Tensor]]:
            return ((batch, self._extractor(images)) for batch, images in source(indices))

        share = processes.share(range(count))
        batches = extract(share) if parts is None else parts.complete(share, extract)
        for indices, features in processes.counted(description, batches, len(share), leave=False):
            features = features.to(device).double()
            total += features.sum(0)
            outer_total.addmm_(features.T, features)
            rows = [row for row, index in enumerate(indices) if index in slots]
            subset[[slots[indices[row]] for row in rows]] = features[rows].float()
        moments = metrics.mean_and_covariance(count, processes.total(total), processes.total(outer_total))
        return Statistics(*moments, processes.total(subset), count)


def _random_subset(total: int, count: int) -> list[int]:
    return sorted(np.random.default_rng(0).permutation(total)[:count].tolist())


def _read_npz(path: Path) -> Statistics:
    try:
        with np.load(path) as saved:
            mean, covariance = (torch.from_numpy(saved[name].astype(np.float64)) for name in ("mu", "sigma"))
    except (KeyError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not an .npz file with the arrays mu and sigma") from error
    mean = mean.flatten()
    if covariance.shape != (len(mean), len(mean)) or not (mean.isfinite().all() and covariance.isfinite().all()):
        raise ValueError(f"{path} must hold a finite mu of length n and sigma of shape (n, n)")
    return Statistics(mean, covariance)
