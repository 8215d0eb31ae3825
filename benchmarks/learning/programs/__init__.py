"""Eighteen programs from other fields, each with the initialization and scales usual there."""

from benchmarks.learning.programs import (
    constrained,
    embedding,
    fitting,
    generative,
    reinforcement,
    transfer,
)

FITTED_PROGRAMS = {
    "PPO": reinforcement.PPO,
    "GAN": generative.GAN,
    "curve fit": fitting.CURVE_FIT,
    "restart at an optimum": fitting.RESTART,
    "distant least squares": fitting.DISTANT_SOLUTION,
    "t-SNE": embedding.TSNE,
    "table with few active rows": embedding.SPARSE_TABLE,
    "NMF": constrained.NMF,
    "charges on a sphere": constrained.SPHERE,
    "new head": transfer.NEW_HEAD,
    "low-rank adapter": transfer.LOW_RANK_ADAPTER,
}

# Never tune a constant of lr="auto" on these programs: their scores measure generalization.
HELD_OUT_PROGRAMS = {
    "REINFORCE": reinforcement.REINFORCE,
    "variational inference": generative.VARIATIONAL_INFERENCE,
    "Gaussian mixture": generative.GAUSSIAN_MIXTURE,
    "unscaled features": fitting.UNSCALED_FEATURES,
    "image registration": fitting.REGISTRATION,
    "phase retrieval": fitting.PHASE_RETRIEVAL,
    "deblurring in a box": constrained.BOX_CONSTRAINT,
}

PROGRAMS = FITTED_PROGRAMS | HELD_OUT_PROGRAMS
