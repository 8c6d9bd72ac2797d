"""One suite that holds any backend to the formula in float64. The tests and `attnx verify` both run it."""

from attnx._tools.conformance.case import Case
from attnx._tools.conformance.cases import CASES
from attnx._tools.conformance.checking import check, check_problem
from attnx._tools.conformance.inputs import build
from attnx._tools.conformance.problem import CaseProblem
from attnx._tools.conformance.tolerance import MismatchError

__all__ = ["CASES", "Case", "CaseProblem", "MismatchError", "build", "check", "check_problem"]
