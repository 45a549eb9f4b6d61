"""The conformance suite of samebits. Its command is `samebits-conformance`."""

from samebits_conformance.cases import all_cases, select
from samebits_conformance.runner import Outcome, run_case

__all__ = ["Outcome", "all_cases", "run_case", "select"]
