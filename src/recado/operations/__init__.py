"""What operators do, for the command line and for programs."""

from recado.operations.operator import Operator

__all__ = ["Operator"]
