"""How vectors become bytes."""

from typing import Annotated

from pydantic import Field

from joulefl.core.settings.base import Bits, Folded, Section, name_or_import_path


class CodecSettings(Section):
    """The codec."""

    name: Annotated[str, Folded, name_or_import_path(("entropy", "uniform", "none"))] = "entropy"
    """entropy, uniform, none (float32), or your own as file.py:Class. When unset, the policy's own."""
    charge_cycles: bool = True
    """Charge the processor cycles of encoding and decoding."""
    subtractive: bool = True
    """For uniform: subtract the shared dither after decoding."""
    range: Annotated[float, Field(ge=1e-30, le=1e30)] | None = None
    """For uniform: the papers' fixed range A. When unset, the range is fitted to each tensor."""
    downlink_bits: Bits = 32.0
    """Bits a weight for the model's changes on their way down. 32 sends the model itself."""
    charge_downlink: bool = False
    """Charge the time and energy of the downlink, which the papers leave out."""
