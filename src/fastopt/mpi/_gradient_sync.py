"""Sums the gradients over the ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from fastopt import Optimizer, Outer, Rows
from fastopt._engine import factors
from fastopt._engine.errors import Name
from fastopt._types import Array
from fastopt.mpi._bucket import Bucket
from fastopt.mpi._channel import Channel
from fastopt.mpi._compiled import Exchange, copy_matching, find_mismatches
from fastopt.mpi._errors import propagate_errors
from fastopt.mpi._gathering import Gatherer
from fastopt.mpi._model import Model
from fastopt.mpi._routes import NO_GRADIENT, GradientMetadata, choose_route, describe_gradient

MetadataByIndex = dict[int, GradientMetadata]  # for each gradient that is not an array


class GradientSync:
    """A step calls `validate`, `plan`, `send` and `build_sums`. Routes and buffers are cached."""

    def __init__(
        self, channel: Channel, optimizer: Optimizer, model: Model, link_gbps: float
    ) -> None:
        self.channel, self.model, self.link_gbps = channel, model, link_gbps
        self.validate_step = optimizer._validate_step
        self.bucket, self.gatherer = Bucket(model.templates), Gatherer()
        self.metadata: Sequence[MetadataByIndex] = ()
        self._allocate([])

    def _allocate(self, summed: list[int]) -> None:
        # Small gradients are exchanged during the check that the ranks agree.
        byte_count = self.bucket.count_bytes(summed)
        self.is_inline = byte_count <= self.channel.max_payload_bytes
        self.exchange = Exchange(self.channel, byte_count if self.is_inline else 0)
        self.bucket.allocate(summed, self.exchange.payload if self.is_inline else None)
        self.sum_tree = self.model.unflatten(self.bucket.views)
        # Validated in place of gradients whose shape and dtype are known to match. Using the views
        # that the step will read avoids replanning, and avoids computing an Outer's product.
        self.placeholders = self.model.templates.copy()
        for i in summed:
            self.placeholders[i] = self.bucket.views[i]
        self.placeholder_tree = self.model.unflatten(self.placeholders)

    def validate(self, params: Any, grads: Any) -> tuple[list[Any], MetadataByIndex]:
        """Return this rank's gradients, cast to their parameters' dtypes, and their metadata."""
        templates, leaves = self.model.templates, self.model.flatten_grads(grads)
        irregular_indices = [
            i
            for i in find_mismatches(templates, leaves, allows_subclasses=False)
            if templates[i] is not None or leaves[i] is not None
        ]
        if not irregular_indices:
            self.validate_step(params, self.placeholder_tree)
            return leaves, {}

        validated_grads = self.placeholders.copy()
        for i in irregular_indices:
            if isinstance(leaves[i], (Outer, Rows)):
                leaves[i] = leaves[i]._validate_pair(Name("grads", self.model.treedef, i))
            if not _is_product_for(templates[i], leaves[i]):
                validated_grads[i] = leaves[i]
        self.validate_step(params, self.model.unflatten(validated_grads))

        metadata = {}
        for i in irregular_indices:
            if leaves[i] is None or isinstance(leaves[i], (Outer, Rows)):
                metadata[i] = describe_gradient(leaves[i])
            elif templates[i] is not None:  # otherwise it is a dataclass's static field
                with np.errstate(all="ignore"):  # the step reports non-finite values
                    leaves[i] = np.asarray(leaves[i], templates[i].dtype)
        return leaves, metadata

    def plan(self, metadata: Sequence[MetadataByIndex]) -> None:
        """Choose the routes. Every rank receives the same `metadata`, so they all agree."""
        if metadata == self.metadata:
            return
        model = self.model
        routes = {i: "summed" for i, template in enumerate(model.templates) if template is not None}
        needs_densifying = False  # on any rank; also set where only some have None
        for i in sorted(set().union(*metadata)):
            metadata_by_rank = [local.get(i) for local in metadata]
            routes[i] = choose_route(
                metadata_by_rank, model.templates[i], model.names[i], self.link_gbps
            )
            needs_densifying |= routes[i] == "summed" or (
                routes[i] == "gathered" and NO_GRADIENT in metadata_by_rank
            )

        self.metadata, self.needs_densifying = metadata, needs_densifying
        self.stepped = [i for i in routes if routes[i] != "skipped"]
        self.gathered = [i for i in routes if routes[i] == "gathered"]
        summed = [i for i in routes if routes[i] == "summed"]
        if summed != self.bucket.indices:
            self._allocate(summed)

    def send(self, comm: MPI.Intracomm, params: Any, leaves: list[Any]) -> list[list[Any]]:
        """Allreduce the dense gradients, and return each rank's gathered gradients."""
        if self.needs_densifying:
            propagate_errors(self.channel, self._densify, params, leaves, self.metadata[comm.rank])
        copy_matching(self.bucket.views, leaves)
        if not self.is_inline:
            self.bucket.allreduce(comm)
        elif self.bucket.messages:  # as a `CachedStep` does, so that both round alike
            self.exchange.compare_digest(0)
            self.exchange.sum_payloads(self.bucket.messages)
        if not self.gathered:
            return []
        return self.gatherer.allgather(comm, [leaves[i] for i in self.gathered])

    def _densify(self, params: Any, leaves: list[Any], metadata: MetadataByIndex) -> None:
        if NO_GRADIENT in metadata.values():  # a None gradient skips its parameter's validation
            validated_grads: list[Any] = [None] * len(leaves)
            for i in self.stepped:
                validated_grads[i] = self.placeholders[i]
            self.validate_step(params, self.model.unflatten(validated_grads))
        for i in metadata:
            if self.bucket.views[i] is not None:
                write_dense(leaves[i], self.bucket.views[i])

    def try_store_converted(self, index: int, gradient: Any) -> bool:
        """Write a gradient to the bucket, or return False if that needs `validate` and `plan`."""
        view = self.bucket.views[index]
        if type(gradient) is np.ndarray:
            is_float = gradient.dtype.kind == "f" or gradient.dtype == view.dtype
            is_storable: bool = is_float and gradient.shape == view.shape
        else:
            planned = self.metadata[self.channel.rank].get(index)
            # Adding `Rows` to the view validates them.
            is_known = isinstance(gradient, Rows | None) or _is_product_for(view, gradient)
            is_storable = is_known and describe_gradient(gradient) == planned
        if is_storable:
            write_dense(gradient, view)
        return is_storable

    def get_row_indices(self, parts: list[list[Any]]) -> dict[int, list[Array]]:
        """Return each rank's row indices for every parameter that was gathered as `Rows`."""
        if not parts:
            return {}
        row_indices = {
            i: [term._get_pair()[0] for term in terms if isinstance(term, Rows)]
            for i, terms in zip(self.gathered, zip(*parts, strict=True), strict=True)
        }
        return {i: indices for i, indices in row_indices.items() if indices}

    def build_sums(self, parts: list[list[Any]]) -> Any:
        """Return the tree of summed gradients, given the result of `send`."""
        if not parts:
            return self.sum_tree
        sums = self.bucket.views.copy()
        for i, terms in zip(self.gathered, zip(*parts, strict=True), strict=True):
            sums[i] = sum(term for term in terms if term is not None)
        return self.model.unflatten(sums)


def _is_product_for(template: Array | None, gradient: Any) -> bool:
    return (
        isinstance(gradient, Outer)
        and template is not None
        and gradient.shape == template.shape
        and np.can_cast(gradient.dtype, template.dtype, "same_kind")
    )


@np.errstate(all="ignore")  # the step reports non-finite values
def write_dense(gradient: Array | Outer | Rows | None, array: Array) -> None:
    if isinstance(gradient, np.ndarray):
        array[...] = gradient
    elif isinstance(gradient, Outer):
        left, right = gradient._get_pair()
        product = right if left is None else factors.multiply(left, right, out=array)
        if product is not array:
            array[...] = product
    else:
        array.fill(0)
        if gradient is not None:
            array += gradient
