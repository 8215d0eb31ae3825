from typing import disjoint_base

from fastopt._engine.fastopt_core import MatrixRule

@disjoint_base
class NewtonSchulz(MatrixRule): ...

@disjoint_base
class RotatedAdam(MatrixRule): ...
