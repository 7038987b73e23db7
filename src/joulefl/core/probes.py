"""The messages with which a server on a real network times a device's link and processor."""

from typing import Annotated

from pydantic import Field

from joulefl.core.messages import Fields, Readings
from joulefl.core.settings.base import MAX_BATCH

#: The action of a probe's Flower message type, ``query.probe``.
PROBE = "probe"
MAX_PROBE_BYTES = 2**17
#: The bits a weight at which a trial's gradient is encoded.
TRIAL_BITS = 2.0


class ProbeRequest(Fields):
    """Server to device: answer with this many bytes, after a trial of training that is thrown away."""

    padding: bytes = b""
    reply_bytes: Annotated[int, Field(ge=0, le=MAX_PROBE_BYTES)] = 0
    batch: Annotated[int, Field(ge=0, le=MAX_BATCH)] = 0
    """0 asks for no trial."""
    steps: Annotated[int, Field(ge=1, le=100)] = 1
    freq_hz: Annotated[float, Field(gt=0)]


class ProbeReply(Fields):
    """The reply to `ProbeRequest`. Its readings are those of a round on a real network."""

    padding: bytes
    readings: Readings
