"""The emulator as a library."""

from joulefl.channel_emulator.radio import Radio
from joulefl.core import billing, cost
from joulefl.core.records import Bill, Channel, Work
from joulefl.core.scenario import Scenario


class LocalEmulator:
    """The `Emulator` in this process. Its answers depend on its arguments alone, and threads may share it."""

    _radio: Radio | None = None

    def channel(self, scenario: Scenario, round_number: int, time_s: float) -> Channel:
        """Return a round's channel. The first call for a scenario refuses a bad log or model."""
        radio = self._radio
        if radio is None or (radio.scenario is not scenario and radio.scenario != scenario):
            radio = self._radio = Radio(scenario)
        return radio.channel(round_number, time_s)

    def charge(self, scenario: Scenario, work: Work) -> Bill:
        """The ledger: return the time and energy of what an exchange really did."""
        return billing.charge(scenario, cost.make_fleet(scenario.devices), work)
