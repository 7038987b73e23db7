"""The policy `paper`: Battiloro, Di Lorenzo, Merluzzi and Barbarossa, "Lyapunov-Based Optimization of Edge
Resources for Energy-Efficient Adaptive Federated Learning", doi 10.1109/TGCN.2022.3186879.

docs/papers.md gives the algorithms as they are implemented, and every departure from the paper.
"""

from joulefl.allocator.base import Policy, Problem
from joulefl.allocator.paper.algorithm1 import Algorithm1
from joulefl.allocator.paper.algorithm2 import Algorithm2


def make_paper(problem: Problem, at_random: bool = False) -> Policy:
    """Return Algorithm 1 if the task gives its curvature, and otherwise Algorithm 2."""
    return (Algorithm2 if problem.curvature is None else Algorithm1)(problem, at_random)
