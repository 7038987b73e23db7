"""A round's training: from the policy's plan to the devices' requests, and from their replies to a step."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from joulefl.core.messages import ModelRequest, TrainReply, TrainRequest, to_bytes
from joulefl.core.records import Exchange, Floats
from joulefl.server.aggregation import aggregate
from joulefl.server.downlink import Downlink, Transfer
from joulefl.server.guard import Guard
from joulefl.server.model import GlobalModel
from joulefl.server.replies import Replies
from joulefl.server.roster import Roster
from joulefl.server.round import Allocation, Quote, Uploads, among
from joulefl.server.scaffold import ControlVariates


class Training:
    """Each round is `prepare`, then `step`."""

    def __init__(
        self, allocation: Allocation, roster: Roster, model: GlobalModel, downlink: Downlink
    ) -> None:
        scenario, self._allocation = allocation.problem.scenario, allocation
        self._roster, self._model, self._downlink = roster, model, downlink
        self.guard = Guard(scenario.devices.all_names, scenario.optimizer.robust)
        scaffolded = scenario.optimizer.name == "scaffold"
        self.variates = ControlVariates(scenario.devices.count, len(model.weights) * scaffolded)
        self._scaffolded = scaffolded
        self.refused: str | None = None
        """The limit of the run, "energy" or "time", that allowed this round no work."""
        self.cost = Quote()
        """Of this round's training."""
        self._sent: dict[int, tuple[ModelRequest, Transfer]] = {}
        self._exchange, self._send_cycles = allocation.problem.exchange(allocation.problem.nobody()), 0.0

    def prepare(self, validation_samples: int, reserve: Quote) -> None:
        """Make a request for each device of the plan that can afford its work, if the run can."""
        allocation, model, plan = self._allocation, self._model, self._allocation.decision
        assert plan.downlink_bits is not None and plan.steps is not None
        widths = dict(zip(plan.devices.tolist(), plan.downlink_bits.tolist(), strict=True))
        transfers = self._downlink.for_training(widths, model.weights, model.steps, model.step_norm)
        buffers = self._downlink.packed(model.buffers)
        if self._scaffolded:
            self.variates.begin(allocation.problem.samples)
        self._sent = {}
        for slot, (device, transfer) in enumerate(transfers.items()):
            request = TrainRequest(
                round=allocation.observation.round,
                version=model.steps,
                batch=int(plan.batch[slot]),
                steps=int(plan.steps[slot]),
                bits=float(plan.bits[slot]),
                freq_hz=float(plan.freq_hz[slot]),
                validation_samples=validation_samples,
                sample_losses=allocation.policy.wants_sample_losses,
                survey=plan.survey,
                correction=to_bytes(self.variates.correction(device)) if self._scaffolded else b"",
                buffers=buffers,
                **transfer.fields,
            )
            self._sent[device] = request, transfer
        self._exchange = self._within_limits(self._planned(validation_samples), reserve)
        kept = self._exchange.plan.devices.tolist()
        if len(kept) < len(plan.devices):
            allocation.decision, self._sent = (
                self._exchange.plan,
                {device: self._sent[device] for device in kept},
            )

    def messages(self) -> list[Message]:
        """Return the requests, for a caller that sends them itself."""
        return [self._roster.message(device, request) for device, (request, _) in self._sent.items()]

    def _planned(self, validation_samples: int) -> Exchange:
        """Return the round's exchange with its true downloads, and uploads that fill their budgets."""
        problem, plan = self._allocation.problem, self._allocation.decision
        transfers = [transfer for _, transfer in self._sent.values()]
        exchange = problem.exchange(replace(plan, downlink_bits=np.array([each.width for each in transfers])))
        validation_cycles = problem.scoring_cycles(plan.devices, validation_samples)
        distinct = np.array([each.width for each in {id(each): each for each in transfers}.values()])
        self._send_cycles = float(problem.send_cycles(distinct).sum())
        sizes = np.array([request.payload_bytes for request, _ in self._sent.values()])
        return replace(
            exchange,
            downlink_bits=8.0 * sizes + problem.header_bits,
            cycles=exchange.cycles + validation_cycles,
            validation_cycles=validation_cycles,
        )

    def _within_limits(self, exchange: Exchange, reserve: Quote) -> Exchange:
        allocation, self.refused = self._allocation, None
        if allocation.limits.binding or allocation.targets.energy_j or allocation.targets.best:
            # Only the replies show how many buffers change, and how long the metric's state is.
            unknown_bytes = self._model.buffers.nbytes + self._roster.tally_bytes
            most = replace(exchange, uplink_bits=exchange.uplink_bits + 8 * unknown_bytes)
            able = allocation.affordable(most, reserves=1)
            self.refused = allocation.exceeded(allocation.quote(among(most, able)) + reserve)
            exchange = among(exchange, able & (not self.refused))
        return exchange

    def step(self, grid: Grid, messages: Iterable[Message] | None = None) -> Uploads:
        """Step the model along the good replies, and charge the work. With none, the model stays as it is.

        The requests are sent now, unless the caller has done that and brings the `messages` that came back.
        """
        allocation, network, plan = self._allocation, self._allocation.network, self._allocation.decision
        timeout_s = network.timeout_s(allocation.observation, self._exchange)
        replies = Replies(TrainReply).collect(grid, self._roster, self._sent, timeout_s, messages)
        for device, reply in replies.good.items():
            self._downlink.trained(device, self._sent[device][1])
            network.resize(device, reply.samples)
        replies.failures |= dict.fromkeys(
            replies.good.keys() & plan.devices[network.outages(plan)].tolist(), "outage"
        )
        learn = self.variates.learn if self._scaffolded else None
        uploads, update = aggregate(
            allocation.problem, plan, replies, self._model.buffers, self.guard, self._loss_weights(), learn
        )
        if update:
            self._model.step(update)
        self._charge(replies, uploads)
        return uploads

    def _loss_weights(self) -> Floats:
        """Return each device's mean sample weight in the loss, over the mean of all samples."""
        own, samples = self._roster.sample_weights, self._allocation.problem.samples
        mean = own @ samples / max(samples.sum(), 1)
        return own / mean if mean else np.ones(len(own))

    def _charge(self, replies: Replies[TrainReply], uploads: Uploads) -> None:
        allocation, problem, exchange = self._allocation, self._allocation.problem, self._exchange
        up_bits, down_bits = exchange.uplink_bits.copy(), replies.downlink_bits(exchange, allocation.network)
        for slot, device in enumerate(exchange.plan.devices.tolist()):
            if device in replies.good:  # A device that gave no reply is charged what was planned.
                reply = replies.good[device]
                tally_bits = 8 * len(reply.tally) * problem.scenario.codec.charge_headers
                up_bits[slot] = (
                    8 * (len(reply.gradient) + len(reply.buffers) + len(reply.sketches))
                    + tally_bits
                    + problem.header_bits
                )
        server_cycles = float(problem.fold_cycles(exchange.plan.bits)[uploads.delivered].sum())
        server_cycles += (
            self._send_cycles * bool(self._sent)
            + problem.step_cycles(exchange.plan.most_steps) * uploads.delivered.any()
        )
        exchange = replace(
            exchange, uplink_bits=up_bits, downlink_bits=down_bits, server_cycles=server_cycles
        )
        if self.refused:
            bill = allocation.book(allocation.background_charge(exchange)).bill
        else:
            bill = allocation.charge(exchange, replies.readings, uploads.failures).bill
        self.cost = Quote(bill.latency_s, bill.energy_j)
