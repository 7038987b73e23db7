"""The server side's only imports of Flower's private or deprecated parts."""

from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.supercore.task_identity import TaskIdentity


def claim_identity() -> None:
    """Let `Message(...)` be built outside a Flower runtime. An identity that a runtime has set is kept."""
    for name, value in (("task_id", 1), ("run_id", 1), ("node_id", SUPERLINK_NODE_ID)):
        try:
            getattr(TaskIdentity, name)
        except RuntimeError:
            setattr(TaskIdentity, name, value)
