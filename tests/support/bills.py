"""Recompute a line of the log from its own fields, by the formulas of docs/running.md."""

import pytest


def exchange_s(devices, server, sharing):
    air = [d["downlink_s"] + d["payload_bits"] / d["rate_bps"] for d in devices]
    own = [
        d.get("round_trip_s", 0) + a + sharing * (sum(air) - a) + d["cycles"] / d["freq_hz"]
        for d, a in zip(devices, air, strict=True)
    ]
    return max(own) + server["cycles"] / server["freq_hz"]


def exchange_j(devices, server):
    for d in devices:
        radio_j = (
            d["tx_power_w"] * d["payload_bits"] / d["rate_bps"] + d.get("rx_power_w", 0) * d["downlink_s"]
        )
        assert d["energy_j"] == pytest.approx(
            d["kappa"] * d["cycles"] * d["freq_hz"] ** 2 + radio_j, rel=1e-4
        )
    assert server["energy_j"] == pytest.approx(server["kappa"] * server["cycles"] * server["freq_hz"] ** 2)
    sending_s = sum(d["downlink_s"] for d in devices) / max(len(devices), 1)
    access_point_j = server.get("access_point_power_w", 0) * sending_s
    return sum(d["energy_j"] for d in devices) + server["energy_j"] + access_point_j


def check_line(line):
    """Assert that every joule, second and byte of an emulated round follows from its line."""
    exchanges = [line, *line["others"]]
    seconds = sum(exchange_s(e["devices"], e["server"], line["sharing"]) for e in exchanges if e["devices"])
    empty_s = 0 if line["devices"] else line["latency_s"] - seconds
    assert min(abs(empty_s), abs(empty_s - line["latency_limit_s"])) < 1e-6
    assert line["latency_s"] == pytest.approx(seconds + empty_s, rel=1e-4)
    shared_j = (
        line["idle_power_w"] * (line["latency_s"] + line["waited_s"])
        + line["ris_power_w"] * line["latency_s"]
    )
    assert line["energy_j"] == pytest.approx(
        sum(exchange_j(e["devices"], e["server"]) for e in exchanges) + shared_j
    )
    assert line["energy_j"] == pytest.approx(sum(line["parts_j"].values()))
    devices = [d for e in exchanges for d in e["devices"]]
    assert line["uplink_bytes"] == pytest.approx(
        sum(d["payload_bits"] for d in devices) / 8, abs=len(devices)
    )
    assert line["downlink_bytes"] == pytest.approx(
        sum(d["downlink_bits"] for d in devices) / 8, abs=len(devices)
    )
