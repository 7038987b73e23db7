"""How vectors become bytes."""

from typing import Annotated

from pydantic import Field

from joulefl.core.settings.base import Bits, Folded, Section, name_or_import_path


class CodecSettings(Section):
    """The codec."""

    name: Annotated[str, Folded, name_or_import_path(("entropy", "uniform", "top-k", "none"))] = "entropy"
    """entropy, uniform, top-k, none (float32), or your own as file.py:Class. A policy may bring its own."""
    charge_cycles: bool = True
    """Charge the processor cycles of encoding and decoding."""
    subtractive: bool = True
    """For uniform: subtract the shared dither after decoding."""
    range: Annotated[float, Field(ge=1e-30, le=1e30)] | None = None
    """For uniform: the papers' fixed range A. When unset, the range is fitted to each tensor."""
    downlink_bits: Bits | None = None
    """Bits a weight for the model's change on its way down; 32 sends the model itself. When unset, joule
    chooses, and other policies get 2, or 32 if the downlink is free."""
    charge_downlink: bool = True
    """Charge the time and energy of the downlink, which the papers leave out."""
    charge_headers: bool = True
    """Charge the bytes of a message besides its payload, and those of joining, which the papers leave out."""
