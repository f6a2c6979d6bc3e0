"""From a graph and its weights to a callable. It knows no model family."""

from mmproj.runtime.binding import bind, bind_all, target_for, transform
from mmproj.runtime.forking import end_threads_before_forks
from mmproj.runtime.plan import Plan, batches
from mmproj.runtime.probing import compare, profile
from mmproj.runtime.proofs import flaws
from mmproj.runtime.weights import checked, stored_dtype

__all__ = [
    "Plan",
    "batches",
    "bind",
    "bind_all",
    "checked",
    "compare",
    "flaws",
    "profile",
    "stored_dtype",
    "target_for",
    "transform",
]

end_threads_before_forks()
