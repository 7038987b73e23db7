"""A simulation's worker, which can also train several devices in one pass."""

from collections.abc import Mapping

import numpy as np

from joulefl.client.local_steps import local_sgd
from joulefl.client.worker import Trained, Worker
from joulefl.core.messages import DecodedReply, TrainReply, TrainRequest
from joulefl.core.records import Tally, Vector

#: By device. The requests have the same weights, batch and steps.
Requests = Mapping[int, TrainRequest]


class CohortWorker(Worker):
    """Its methods raise whatever torch does, if the task cannot be mapped over devices."""

    def suits_cohort(self, request: TrainRequest) -> bool:
        """Return whether a request is for plain steps, on a small model."""
        extras = request.survey or request.sample_losses or request.validation_samples or request.correction
        is_plain = not (extras or self.scenario.optimizer.sends_change(request.steps))
        return is_plain and self.trainer.suits_cohort(request.batch)

    def train_together(self, requests: Requests) -> dict[int, TrainReply]:
        replies = {}
        for (device, request), trained in zip(requests.items(), self._together(requests), strict=True):
            fields = self._upload(device, request, trained, decoded=True)
            replies[device] = (DecodedReply if "estimate" in fields else TrainReply)(
                round=request.round, **fields
            )
        return replies

    def is_same_together(self, requests: Requests) -> bool:
        """Return whether one pass gives each device's own result, to the bit, before a codec can hide any."""
        weights = self._weights(requests)
        for (device, request), together in zip(requests.items(), self._together(requests), strict=True):
            alone = self._trained(weights, device, request)
            if not (np.array_equal(alone.gradient, together.gradient) and alone[1:] == together[1:]):
                return False
        return True

    def _weights(self, requests: Requests) -> Vector:
        if (weights := self._replica.values(*next(iter(requests.items())))) is None:
            raise LookupError("the devices lack the weights that their requests start from")
        return weights

    def _together(self, requests: Requests) -> list[Trained]:
        first, task = next(iter(requests.values())), self.scenario.task
        batch = max(first.batch, self.trainer.min_batch)
        with (
            self.trainer.cohort(self._weights(requests), requests, first.round) as cohort,
            np.errstate(all="ignore"),
        ):
            gradients = local_sgd(cohort, cohort.gradient(batch), batch, first.steps, task, None)
        tallies = cohort.tallies if self._scores_batches else [Tally()] * len(requests)
        return [*map(Trained, gradients, cohort.losses_rms, tallies)]
