"""The data-parallel step, and the recovery that keeps the replicas identical."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from mpi4py import MPI
from mpi4py.util import pkl5

from fastopt import Optimizer
from fastopt._engine import errors
from fastopt._engine.fastopt_core import FINITE
from fastopt.mpi import _host
from fastopt.mpi._bucket import Bucket
from fastopt.mpi._channel import get_channel
from fastopt.mpi._compiled import (
    COMPLETED,
    INAPPLICABLE,
    MISMATCHED,
    CachedStep,
    ReplicaChecksum,
    copy_matching,
)
from fastopt.mpi._errors import are_equal, propagate_errors, require_equal
from fastopt.mpi._gradient_sync import GradientSync, MetadataByIndex
from fastopt.mpi._model import Model, list_untrainable_arrays, list_writable_indices
from fastopt.mpi._optimizer import Hyperparameters, copy_optimizer, is_fused

INTRA_HOST_GBPS, INTER_HOST_GBPS = 100.0, 25.0
LR_TOLERANCE = 1e-4  # relative, and enough for long sums in float32

STEP_MISMATCH_HINT = "every rank must take the same step"
DRIFT_WARNING = (
    "the weights differed between ranks, so rank 0's weights and optimizer state were copied to "
    "all ranks, and this DataParallel will broadcast the weights after each step; to avoid that "
    "cost, make the same edits and draw the same noise on every rank, or create a new "
    "DataParallel after an edit"
)


class DataParallel:
    """Synchronous data-parallel training: every rank steps on the mean of all ranks' gradients.

    The constructor and `step` are collective, so every rank of `comm` must call them in the same
    order. The constructor copies rank 0's writable arrays, optimizer state and hyperparameters to
    the other ranks, but not functions such as a schedule. It also lowers the thread counts of
    fastopt, BLAS and OpenMP, so that the ranks of a host share its cores.

    Parameters
    ----------
    optimizer : Optimizer
        This rank's optimizer, of the same class on every rank.
    params : ndarray or nested containers of ndarray
        As for ``Optimizer.step``, with the same structure, order, shapes and dtypes on every
        rank. If they change, call ``optimizer.adapt`` and create a new instance.
    comm : mpi4py.MPI.Intracomm, default MPI.COMM_WORLD
        The ranks that train together.
    link_gbps : float or None, default None
        Bandwidth between ranks in gigabits per second, which determines whether ``Outer`` and
        ``Rows`` gradients are sent as they are or as dense arrays. None means 100 if all ranks
        are on one host, and otherwise 25.

    Raises
    ------
    TypeError, ValueError
        On every rank, if an argument is invalid on any rank or differs between ranks.

    Examples
    --------
    Run with ``mpiexec -n 4 python -m mpi4py train.py``. Without ``mpiexec`` there is one rank.

    >>> from mpi4py import MPI
    >>> from fastopt.mpi import DataParallel
    >>> rng = np.random.default_rng(MPI.COMM_WORLD.rank)  # different data on each rank
    >>> w = np.zeros(3)
    >>> parallel = DataParallel(fastopt.SGD(lr=0.5), w)
    >>> for _ in range(50):
    ...     x = rng.normal(size=(32, 3))
    ...     parallel.step(w, x.T @ (x @ w - x.sum(axis=1)) / len(x))
    >>> w.round(3)
    array([1., 1., 1.])
    """

    def __init__(
        self,
        optimizer: Optimizer,
        params: Any,
        comm: MPI.Intracomm = MPI.COMM_WORLD,
        *,
        link_gbps: float | None = None,
    ) -> None:
        self._optimizer, self.comm = optimizer, comm
        self._channel = channel = get_channel(comm)
        hosts = propagate_errors(channel, MPI.Get_processor_name, operation="DataParallel()")
        self._link_gbps = INTRA_HOST_GBPS if are_equal(hosts) else INTER_HOST_GBPS
        descriptions = propagate_errors(channel, self._set_up, params, link_gbps)
        require_equal(
            descriptions, "pass matching arguments on every rank, with params in the same order"
        )
        channel.instance_count += 1
        self._instance_number = channel.instance_count
        self._cached_step: CachedStep | None = None
        self._sync = GradientSync(channel, optimizer, self._model, self._link_gbps)
        self._weight_bucket = Bucket(self._model.templates)
        self._replica_checksum = ReplicaChecksum(self._model.treedef.size)

        weights = self._model.flatten_params(params)
        copy_optimizer(channel, 0, optimizer)
        self._copy_weights_from(0, weights, list_writable_indices(weights))
        self._weight_bucket.allocate([])  # frees the buffer, which is rarely needed again
        constants = list_untrainable_arrays(weights)
        root_constants = pkl5.Intracomm(channel.comm).bcast(constants)
        for local, root_array in zip(constants, root_constants, strict=True):
            local[...] = root_array

        _host.limit_thread_pools(comm)
        # Memory layouts affect the rounding of BLAS.
        layouts = [weights[i].strides for i in list_writable_indices(weights)]
        self._is_fused = is_fused(optimizer)
        fingerprints = propagate_errors(
            channel, lambda: (_host.describe_arithmetic(), layouts, self._is_fused)
        )
        self._broadcasts = not are_equal(fingerprints)

    def _set_up(self, params: Any, link_gbps: float | None) -> str:
        if not isinstance(self._optimizer, Optimizer):
            raise TypeError(
                f"expected an optimizer, such as fastopt.Adam(), not {self._optimizer!r}"
            )
        if link_gbps is not None:
            if not link_gbps > 0:
                raise ValueError(f"link_gbps must be above 0, not {link_gbps!r}")
            self._link_gbps = float(link_gbps)
        self._model = Model(params)
        self._hyperparameters = Hyperparameters(self._optimizer)
        model = self._model.describe(self._model.flatten_params(params))
        return f"{type(self._optimizer).__name__}\nlink_gbps={self._link_gbps}\n{model}"

    @property
    def optimizer(self) -> Optimizer:
        """This rank's optimizer, for assigning hyperparameters and saving checkpoints."""
        return self._optimizer

    def step(self, params: Any, grads: Any, *, grad_scale: float = 1.0) -> None:
        """Update `params` in place on every rank, with the mean of the ranks' gradients.

        Clipping and all other options apply to the mean, in which each rank has equal weight. To
        weight samples equally across batches of different sizes, divide each rank's summed
        gradients by the mean batch size.

        Parameters
        ----------
        params : ndarray or nested containers of ndarray
            The parameters, as passed to the constructor.
        grads : same structure as `params`
            This rank's gradients: arrays, ``Outer``, ``Rows`` or None. None counts as zero, and
            skips the parameter if every rank passes it. Ranks may pass different kinds, except
            that lazy ``Rows`` combine only with None.
        grad_scale : float, default 1.0
            Multiplies the mean gradient before clipping. It must be equal on all ranks.

        Raises
        ------
        Exception
            Whatever the step raises on any rank is raised on all, and nothing is changed.
        ValueError
            If the ranks differ in a hyperparameter or the step count, or step different instances.
        RuntimeError
            If another rank has exited.

        Warns
        -----
        RuntimeWarning
            If the weights differ between ranks. All ranks then take rank 0's weights and state.

        Examples
        --------
        >>> from fastopt.mpi import DataParallel
        >>> params = {"w": np.ones(2), "frozen": np.ones(2)}
        >>> parallel = DataParallel(fastopt.SGD(lr=0.5), params)
        >>> parallel.step(params, {"w": np.ones(2), "frozen": None})
        >>> params
        {'w': array([0.5, 0.5]), 'frozen': array([1., 1.])}
        """
        cached_step = self._cached_step
        outcome = cached_step.run(params, grads, grad_scale) if cached_step else INAPPLICABLE
        if outcome != COMPLETED:
            self._cached_step = None
            self._take_full_step(params, grads, grad_scale, outcome == MISMATCHED)

    def _take_full_step(
        self, params: Any, grads: Any, grad_scale: float, is_mismatched: bool
    ) -> None:
        channel, optimizer, sync = self._channel, self._optimizer, self._sync
        weights: list[Any]
        gradients: list[Any]

        def validate() -> tuple[str, float, int | None, MetadataByIndex]:
            nonlocal weights, gradients
            weights = self._model.flatten_params(params)
            gradients, metadata = sync.validate(params, grads)
            return (
                self._describe_step(grad_scale),
                optimizer.current_lr,
                self._compute_checksum(weights),
                metadata,
            )

        operation = f"step() of DataParallel number {self._instance_number}"
        results = propagate_errors(
            channel, validate, operation=operation, is_mismatched=is_mismatched
        )
        descriptions, learning_rates, checksums, metadata = zip(*results, strict=True)
        require_equal(descriptions, STEP_MISMATCH_HINT)
        if not are_equal(learning_rates):
            if optimizer.lr == "auto" and self._is_fused and not self._broadcasts:
                # The search is deterministic, so it has read weights that differ.
                self._repair_drift(weights)
                checksums = (None,)
            else:
                self._synchronize_lr(learning_rates)

        sync.plan(metadata)
        parts = sync.send(self.comm, params, gradients)
        self._replica_checksum.record_step(sync.stepped, sync.get_row_indices(parts))

        def update() -> None:
            scale = float(grad_scale) / channel.size
            optimizer.step(params, sync.build_sums(parts), grad_scale=scale)

        if self._is_fused and not self._broadcasts and are_equal(checksums):
            update()
            if not sync.gathered:
                self._cached_step = CachedStep(
                    optimizer,
                    sync,
                    self.comm,
                    self._replica_checksum,
                    self._instance_number,
                    gradients,
                )
            return
        self._update_and_reconcile(update, weights)
        # A custom optimizer may have added noise in this step.
        if not (
            are_equal(checksums) and are_equal(channel.allgather(self._compute_checksum(weights)))
        ):
            self._repair_drift(weights)

    def _describe_step(self, grad_scale: float) -> str:
        """Return one line for each value that must be equal on all ranks."""
        steps, lr = self._optimizer.steps, self._optimizer.lr
        lr_text = "a function" if callable(lr) else lr
        scale = FINITE.validate("grad_scale", grad_scale)
        return f"{steps=}\nlr={lr_text}\ngrad_scale={scale}\n{self._hyperparameters.describe()}"

    def _compute_checksum(self, weights: list[Any]) -> int | None:
        return None if self._broadcasts else self._replica_checksum.compute(weights)

    def _synchronize_lr(self, learning_rates: Sequence[float]) -> None:
        """Follow rank 0 where learning rates differ by rounding. Raise if schedules differ."""
        if not math.isclose(min(learning_rates), max(learning_rates), rel_tol=LR_TOLERANCE):
            if callable(self._optimizer.lr):
                require_equal([f"lr={lr}" for lr in learning_rates], STEP_MISMATCH_HINT)
            copy_optimizer(self._channel, 0, self._optimizer)  # lr depends on the state
        self._broadcasts = True

    def _repair_drift(self, weights: list[Any]) -> None:
        copy_optimizer(self._channel, 0, self._optimizer)
        self._copy_weights_from(0, weights, self._replica_checksum.ever_stepped)
        self._broadcasts = True
        errors.warn(DRIFT_WARNING, RuntimeWarning)

    def _update_and_reconcile(self, update: Callable[[], None], weights: list[Any]) -> None:
        try:
            propagate_errors(self._channel, update)
        except Exception:  # not `finally`: a rank that is exiting must not block
            self._reconcile(weights)
            raise
        self._reconcile(weights)

    def _reconcile(self, weights: list[Any]) -> None:
        counts = self._channel.allgather(self._optimizer.steps)
        if not are_equal(counts):
            # A rank that raised or skipped has changed nothing, so its state is the rollback point.
            root = counts.index(min(counts))
            copy_optimizer(self._channel, root, self._optimizer)
            self._copy_weights_from(root, weights, self._sync.stepped)
        elif self._broadcasts:
            self._copy_weights_from(0, weights, self._sync.stepped)

    def _copy_weights_from(self, root: int, weights: list[Any], indices: list[int]) -> None:
        bucket = self._weight_bucket
        bucket.allocate(indices)
        if self.comm.rank == root:
            copy_matching(bucket.views, weights)
        bucket.broadcast(self.comm, root)
        if self.comm.rank != root:
            copy_matching(weights, bucket.views)
