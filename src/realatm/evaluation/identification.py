"""Closed-set identification (Table 3): the fraction of probes whose identity is among the top M gallery matches."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm

from realatm.errors import InputError
from realatm.evaluation import tables
from realatm.evaluation.backbones import EmbeddingFunction
from realatm.evaluation.score_file import IdentityIndex, parse_score_file
from realatm.evaluation.scoring import convert_to_tensor, read_first_frames
from realatm.evaluation.tables import Table, write_csv
from realatm.media.sources import Source, find_sources
from realatm.metrics.frame_sampling import select_evenly_spaced_indices
from realatm.metrics.noise_control import RAW_INPUT
from realatm.restoration.restorer import Restorer

PROVENANCE_FILE = "provenance.json"
OUTPUT_FILES = ("cmc.png", "cmc.csv", "cmc.json", PROVENANCE_FILE, *tables.OUTPUT_FILES)
REPORTED_RANKS = (1, 5, 10, 15, 20)
"""The values of M that have a column in the table."""


@dataclass(frozen=True)
class SimilarityMatrix:
    """The similarity of each probe to each gallery identity.

    Args:
        scores: ``(probe_count, identity_count)``, where higher means more similar.
        true_indices: The column index of each probe's true identity.
    """

    scores: np.ndarray
    true_indices: list[int]

    def compute_cmc(self) -> list[float]:
        """Return the cumulative match characteristic: the top-M accuracy, in [0, 1], for M = 1 to the identity count.

        A tie counts against the probe, so constant scores give zero accuracy below the last rank.
        """
        genuine_scores = self.scores[np.arange(len(self.true_indices)), self.true_indices]
        ranks = (self.scores >= genuine_scores[:, None]).sum(1)
        return [float((ranks <= m).mean()) for m in range(1, self.scores.shape[1] + 1)]


def read_scores(path: Path, is_distance: bool = False) -> SimilarityMatrix:
    """Return the matrix in a CSV file, negated if ``is_distance``.

    The header lists the gallery's identities, and each row starts with a probe's true identity.
    """
    scores, true_indices = parse_score_file(path)
    return SimilarityMatrix(np.array(scores) * (-1 if is_distance else 1), true_indices)


def _find_labeled_sources(root: Path) -> list[tuple[str, Source]]:
    """Return ``(identity, source)`` pairs. The identity is the directory name or file stem directly under ``root``."""
    pairs = []
    for source in find_sources(root):
        if source.path == root:
            pairs += [(file.stem, Source(file, (file,))) for file in source.files]
        else:
            top_level_path = root / source.path.relative_to(root).parts[0]
            pairs.append((top_level_path.name if top_level_path.is_dir() else top_level_path.stem, source))
    return pairs


@torch.inference_mode()
def _compute_mean_embedding(embed_images: EmbeddingFunction, frames: list[np.ndarray]) -> Tensor:
    """Return the unit-length mean ``(D,)`` of the L2-normalized embeddings of ``frames``, each ``(H, W, C)``."""
    embeddings = torch.cat([F.normalize(embed_images(convert_to_tensor(frame))) for frame in frames])
    return F.normalize(embeddings.mean(0), dim=0)


class IdentificationDataset:
    """A gallery of at least two identities, and probes that each belong to one of them.

    Attributes:
        identity_names: The gallery's identities, in the order of the similarity matrix's columns.
        identity_indices: The index into ``identity_names`` for each probe identity, as spelled on disk.
    """

    def __init__(self, gallery_directory: Path, probe_directory: Path) -> None:
        self.gallery, self.probes = _find_labeled_sources(gallery_directory), _find_labeled_sources(probe_directory)
        self.identity_names = list(dict.fromkeys(name for name, _ in self.gallery))
        identities = IdentityIndex(self.identity_names)
        indices = {name: identities.find_index(name, str(probe_directory)) for name, _ in self.probes}
        self.identity_indices = {name: index for name, index in indices.items() if index is not None}
        if unknown_names := sorted(indices.keys() - self.identity_indices.keys()):
            raise InputError(
                f"--probes {probe_directory} has identities that --gallery {gallery_directory} lacks: "
                f"{', '.join(unknown_names[:5])}; use the same directory names in both"
            )
        if len(self.identity_names) < 2:
            raise InputError(
                f"--gallery {gallery_directory} contains fewer than two identities ({self.identity_names}); "
                "use one subdirectory per identity"
            )

    def compute_similarities(
        self, embed_images: EmbeddingFunction, restorers: dict[str, Restorer], max_frame_count: int, sample_count: int
    ) -> dict[str, SimilarityMatrix]:
        """Return the cosine similarities of the raw probes and of each restorer's output, by label.

        The first ``max_frame_count`` frames of each clip are read, and the embeddings of ``sample_count`` of those
        frames are averaged. The gallery is never restored.
        """

        def read_clip(source: Source) -> list[np.ndarray]:
            return read_first_frames(source, max_frame_count)

        def sample_frames(clip: list[np.ndarray]) -> list[np.ndarray]:
            """Return up to ``sample_count`` evenly spaced frames of ``clip``, each ``(H, W, C)``."""
            return [clip[index] for index in select_evenly_spaced_indices(len(clip), sample_count)]

        def embed_identity(identity: str) -> Tensor:
            """Return the mean embedding ``(D,)`` of all gallery sources of ``identity``."""
            sources = [source for name, source in self.gallery if name == identity]
            frames = [frame for source in sources for frame in sample_frames(read_clip(source))]
            return _compute_mean_embedding(embed_images, frames)

        gallery_embeddings = torch.stack([embed_identity(name) for name in tqdm(self.identity_names, "gallery")])
        rows_by_label: dict[str, list[Tensor]] = {label: [] for label in (RAW_INPUT, *restorers)}
        for _, source in tqdm(self.probes, "probes"):
            input_clip = read_clip(source)
            for label, rows in rows_by_label.items():
                clip = input_clip
                if label in restorers:
                    clip = list(restorers[label].stream(input_clip, prefetch=True, live=False))
                rows.append(gallery_embeddings @ _compute_mean_embedding(embed_images, sample_frames(clip)))
        true_indices = [self.identity_indices[name] for name, _ in self.probes]
        return {
            label: SimilarityMatrix(torch.stack(rows).numpy(), true_indices) for label, rows in rows_by_label.items()
        }


def _plot_cmc_curves(curves: dict[str, list[float]], output_path: Path) -> None:
    """Save a plot of ``curves``, which maps each method's label to its top-M accuracies in [0, 1]."""
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    lines = [axes.plot(range(1, len(cmc) + 1), cmc, marker=".")[0] for cmc in curves.values()]
    axes.set(xlabel="M", ylabel="Top-M accuracy", ylim=(0, 1.02), title="Cumulative match characteristic")
    for text in axes.legend(lines, list(curves)).get_texts():
        text.set_parse_math(False)
    figure.savefig(output_path, dpi=130)


def write_results(output_directory: Path, matrices: dict[str, SimilarityMatrix]) -> Table:
    """Create ``output_directory``, write the CMC curves and top-M table of ``matrices``, and return the table."""
    curves = {label: matrix.compute_cmc() for label, matrix in matrices.items()}
    ranks = [m for m in REPORTED_RANKS if m <= min(map(len, curves.values()))]
    rows = (
        [label, len(matrices[label].true_indices), *(f"{cmc[m - 1]:.1%}" for m in ranks)]
        for label, cmc in curves.items()
    )
    table = Table("Identification", ["", "Probes", *(f"Top-{m}" for m in ranks)], list(rows))
    output_directory.mkdir()
    table.write_files(output_directory)
    (output_directory / "cmc.json").write_text(json.dumps(curves, indent=1))
    points = ([label, m, accuracy] for label, cmc in curves.items() for m, accuracy in enumerate(cmc, 1))
    write_csv(output_directory / "cmc.csv", [["method", "m", "accuracy"], *points])
    _plot_cmc_curves(curves, output_directory / "cmc.png")
    return table
