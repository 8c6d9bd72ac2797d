"""One suite that holds any backend to the formula in float64. The tests and `attnx verify` both run it."""

from attnx._conformance.case import Case
from attnx._conformance.cases import CASES
from attnx._conformance.checking import check, check_problem
from attnx._conformance.inputs import build
from attnx._conformance.problem import Problem
from attnx._conformance.tolerance import MismatchError

__all__ = ["CASES", "Case", "MismatchError", "Problem", "build", "check", "check_problem"]
