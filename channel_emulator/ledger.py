"""The ledger: the time and energy of what an exchange really did."""

from joulefl.core import billing, cost
from joulefl.core.records import Bill, Work
from joulefl.core.scenario import Scenario


def charge(scenario: Scenario, work: Work) -> Bill:
    """Return the bill of some work, by the scenario's own devices."""
    return billing.charge(scenario, cost.make_fleet(scenario.devices), work)
