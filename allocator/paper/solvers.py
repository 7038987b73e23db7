"""Searches for the devices, bits and batch of a round. Each returns at least one device, as in the papers."""

from collections.abc import Callable

import numpy as np

from joulefl.allocator.paper.prices import Choice, Prices
from joulefl.core.records import Floats

#: Maps the devices and widths chosen so far to the objective's learning terms once one more device joins,
#: in watts, [batch, device, width].
Learning = Callable[[list[int], list[int]], Floats]


def exact(prices: Prices, reward_w: Floats) -> Choice:
    """Return the best choice when each device earns `reward_w` ([batch, width]) whoever else is chosen.

    With the count k and the batch fixed the problem separates: give each device its best width, and take the
    k cheapest. Links only get dearer as k grows, so the costs at one count bound the totals of all larger
    ones, and in a large fleet most counts are never priced.
    """
    size = len(prices.devices)
    work_w = prices.compute_w[:, :, None] - reward_w[:, None, :]
    bound_w = np.full(size, -np.inf)  # For each count from 1; infinite once it has been priced.
    best_w, best = np.inf, (1, 0)
    counts = np.arange(1, min(prices.counts_at_once, size) + 1)
    while len(counts):
        links_w = prices.links(counts)[:, None]
        device_w = links_w[..., 0] + work_w[..., 0]  # [count, batch, device]
        for width in range(1, len(prices.bits)):
            np.minimum(device_w, links_w[..., width] + work_w[..., width], out=device_w)
        device_w.sort()
        totals_w = device_w.cumsum(-1) + prices.server_w[1:]  # [count priced, batch, count taken]
        own_w = totals_w[np.arange(len(counts)), :, counts - 1]
        row, batch = divmod(int(own_w.argmin()), len(prices.batches))
        if own_w[row, batch] < best_w:
            best_w, best = own_w[row, batch], (int(counts[row]), batch)
        bound_w[counts - 1] = np.inf
        above = slice(counts[-1], None)
        bound_w[above] = np.maximum(bound_w[above], totals_w[-1, :, above].min(0))
        hopeful = np.flatnonzero(bound_w < best_w) + 1
        step = len(hopeful) / (min(prices.counts_at_once, len(hopeful)) + 1)
        counts = hopeful[(step * np.arange(1, min(prices.counts_at_once, len(hopeful)) + 1)).astype(int)]
    count, batch = best
    device_w = prices.links_at(count) + work_w[batch]
    chosen = np.argsort(device_w.min(1), kind="stable")[:count]
    return Choice(chosen.tolist(), device_w[chosen].argmin(1).tolist(), batch)


def greedy(prices: Prices, learning: Learning) -> Choice:
    """The published search: add the best (device, width) while the objective falls.

    Unlike the printed Algorithm 2, it starts afresh for each batch size. Unlike both algorithms, it prices
    the devices already chosen again at each step, since their share of the band shrinks.
    """
    results = []
    for batch, compute_w in enumerate(prices.compute_w):
        devices: list[int] = []
        widths: list[int] = []
        best_w = np.inf
        for count in range(1, len(prices.devices) + 1):
            device_w = prices.links_at(count) + compute_w[:, None]
            joined_w = device_w + learning(devices, widths)[batch]
            others_w = prices.server_w[count]
            for device, width in zip(devices, widths, strict=True):
                others_w += device_w[device, width]
                joined_w[device] = np.inf
            device, width = divmod(int(joined_w.argmin()), len(prices.bits))
            total_w = others_w + joined_w[device, width]
            if devices and not total_w < best_w:
                break
            best_w, devices, widths = total_w, [*devices, device], [*widths, width]
        results.append((best_w, Choice(devices, widths, batch)))
    return min(results)[1]


def random_search(prices: Prices, learning: Learning, random: np.random.Generator, draws: int) -> Choice:
    """Return the best of `draws` random sets with random widths, each tried with every batch size."""
    size, results = len(prices.devices), []
    counts = random.integers(1, size + 1, draws)
    counts[0] = 1  # One device alone is always admitted.
    for count in counts.tolist():
        devices = random.permutation(size)[:count].tolist()
        widths = random.integers(len(prices.bits), size=count).tolist()
        learning_w = learning(devices[:-1], widths[:-1])[:, devices[-1], widths[-1]]
        batch = int((learning_w + prices.compute_w[:, devices].sum(1)).argmin())
        choice = Choice(devices, widths, batch)
        results.append((prices.cost_w(choice) + learning_w[batch], choice))
    return min(results)[1]
