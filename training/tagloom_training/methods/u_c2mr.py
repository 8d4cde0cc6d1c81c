"""U-C2MR, unsupervised context-and-content retrieval (Qi et al. 2012, eq. 11).

min over H:  |A - H|^2 on tagged rows + lambda tr(H' L H) + gamma |H|_*
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from tagloom.arrays import BoolArray, FloatArray
from tagloom.model.scorers import LatentScorer
from tagloom.model.space import Neighbors
from tagloom_training.methods.base import MethodSpec, TrainingSet
from tagloom_training.methods.graph import build_content_laplacian
from tagloom_training.methods.linear_algebra import SmoothObjective, fit_ridge_regression, minimize_proximal
from tagloom_training.methods.targets import Targets

_MAX_DIRECTIONS = 320
_PROPAGATION_STEPS = 12


@dataclass(frozen=True)
class UC2MRSettings:
    """`L` is scaled to a mean degree of one."""

    content: float = 0.15
    """`lambda`."""
    low_rank: float = 0.1
    """`gamma`."""
    steps: int = 10
    tolerance: float = 3e-3


def make_smooth_objective(links: FloatArray, tagged: BoolArray, laplacian: csr_array) -> SmoothObjective:
    """Return `K(H)` of eq. 12, given `lambda L`."""

    def evaluate(estimate: FloatArray) -> tuple[float, FloatArray]:
        errors = (estimate - links) * tagged[:, None]
        penalty_gradient = laplacian @ estimate
        return float(np.vdot(errors, errors) + np.vdot(estimate, penalty_gradient)), 2 * (errors + penalty_gradient)

    return evaluate


def complete_links(links: FloatArray, tagged: BoolArray, laplacian: csr_array, settings: UC2MRSettings) -> FloatArray:
    """Return `H`, the noise-free context links."""
    laplacian = settings.content * laplacian
    # A proximal step propagates a tag by one edge only. Jacobi steps on the smooth term give a good start.
    diagonal = (tagged + laplacian.diagonal() + 1e-6).astype(links.dtype)[:, None]
    start = np.where(tagged[:, None], links, links[tagged].sum(axis=0) / max(int(tagged.sum()), 1))
    for _ in range(2 if tagged.all() else _PROPAGATION_STEPS):
        start -= ((start - links) * tagged[:, None] + laplacian @ start) / diagonal
    return minimize_proximal(
        make_smooth_objective(links, tagged, laplacian),
        start,
        settings.low_rank,
        inverse_step=2.5 * float(diagonal.max()),
        steps=settings.steps,
        tolerance=settings.tolerance,
    )


def compute_latent_space(
    context: Targets, neighbors: Neighbors, settings: UC2MRSettings
) -> tuple[FloatArray, FloatArray]:
    """Return `X = U S` and `V'` of `H`.

    The rows of the optimal `H` lie in the span of the rows of `A`. So when tags are many, `H` is kept factored,
    and sought within the leading directions of that span.
    """
    links = context.present
    if context.label_count > _MAX_DIRECTIONS:
        from sklearn.utils.extmath import randomized_svd  # Slow to import, and few collections need it.

        basis = randomized_svd(links, _MAX_DIRECTIONS, n_iter=2, random_state=0)[2]
    else:
        basis = np.eye(context.label_count, dtype=links.dtype)
    completed = complete_links(links @ basis.T, context.annotated, build_content_laplacian(neighbors), settings)
    squares, directions = np.linalg.eigh(completed.T @ completed)
    directions = directions[:, squares >= 1e-6 * squares[-1]][:, ::-1]
    return completed @ directions, directions.T @ basis


def fit_u_c2mr(data: TrainingSet, settings: UC2MRSettings) -> LatentScorer:
    """Fit on the landmarks' graph. The columns are the concepts, then the tags; without tags, concepts are `A`."""
    neighbors, (concepts, tags) = data.graph.neighbors, data.graph.kinds
    latent, readout = compute_latent_space(tags if tags.label_count else concepts, neighbors, settings)
    intercepts = np.zeros(readout.shape[1], dtype=latent.dtype)
    if tags.label_count and concepts.label_count:
        # The classifiers learn from what a new image will have: its neighbors' latent vectors, not its own tags.
        smoothed = neighbors.average_rows(latent)[concepts.annotated]
        coefficients, offsets = fit_ridge_regression(smoothed, concepts.present[concepts.annotated], shrinkage=0.05)
        readout, intercepts = np.hstack([coefficients, readout]), np.concatenate([offsets, intercepts])
    return LatentScorer(latent, readout, intercepts)


def fit_joint_u_c2mr(data: TrainingSet, settings: UC2MRSettings) -> LatentScorer:
    """Complete both kinds of label, and read the concepts from both latent spaces.

    The tags' space alone loses what the concepts say about the images that have no tags.
    """
    neighbors, (concepts, tags) = data.graph.neighbors, data.graph.kinds
    concept_latent, _ = compute_latent_space(concepts, neighbors, settings)
    tag_latent, tag_readout = compute_latent_space(tags, neighbors, settings)
    latent = np.hstack([concept_latent, tag_latent])
    coefficients, offsets = fit_ridge_regression(latent[concepts.annotated], concepts.present[concepts.annotated], 0.3)
    readout = np.hstack([coefficients, np.pad(tag_readout, ((concept_latent.shape[1], 0), (0, 0)))])
    return LatentScorer(latent, readout, np.pad(offsets, (0, tags.label_count)))


SPEC = MethodSpec(LatentScorer, fit_u_c2mr, UC2MRSettings(), {"content": 4, "low_rank": 4})
