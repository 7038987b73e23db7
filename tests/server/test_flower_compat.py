"""What we assume of Flower's private and deprecated parts."""

import pytest
from flwr.app import Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from joulefl.server.flower_compat import claim_identity


@pytest.fixture
def no_identity(monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, None)


def test_a_message_needs_the_claimed_identity(no_identity):
    with pytest.raises(RuntimeError):
        Message(RecordDict(), 7, "train")
    claim_identity()
    assert Message(RecordDict(), 7, "train").metadata.dst_node_id == 7


def test_a_real_runtime_keeps_its_identity(no_identity):
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 11, 12, 13
    claim_identity()
    metadata = Message(RecordDict(), 7, "train").metadata
    assert (metadata.run_id, metadata.src_node_id) == (12, 13)
