"""The test metric, which no policy sees: it decides when the target counts as reached."""

from collections.abc import Iterable

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from joulefl.core.messages import TestReply, TestRequest, to_bytes
from joulefl.core.records import Score
from joulefl.core.scenario import Scenario
from joulefl.core.settings.run import Targets
from joulefl.server.evaluation import Evaluation, pooled
from joulefl.server.model import GlobalModel
from joulefl.server.roster import Roster
from joulefl.tasks.base import Trainer


class Referee:
    """Scores the model on the server's test data, or has the devices score it on their held-out samples."""

    def __init__(
        self, scenario: Scenario, trainer: Trainer, model: GlobalModel, roster: Roster, evaluation: Evaluation
    ) -> None:
        self._scenario, self._trainer, self._model = scenario, trainer, model
        self._roster, self._evaluation = roster, evaluation
        self._full_test: tuple[int, Score] | None = None

    def meets(self, score: Score | None, targets: Targets) -> bool:
        return score is not None and self._evaluation.meets(score, targets)

    def test(self, grid: Grid, round_number: int, targets: Targets, final: bool) -> Score | None:
        """Return the test metric, or None if it is not finite. The `final` one uses all the test samples."""
        if final and self._full_test and self._full_test[0] == round_number:
            return self._full_test[1]
        if self._trainer.server_has_data:
            target = None if final else self._evaluation.target(targets)
            score = pooled([self._trainer.test(self._model.scored_values(), round_number, target)])
        else:
            timeout_s = self._scenario.run.reply_timeout_s
            replies = grid.send_and_receive(self.requests(round_number), timeout=timeout_s)
            score = self.pool(round_number, replies)
        if score and self.meets(score, targets):  # A test stops early only on a miss.
            self._full_test = round_number, score
        return score

    def requests(self, round_number: int) -> list[Message]:
        """Ask every connected device for its share of the test samples."""
        samples = -(-self._scenario.evaluation.test_samples // self._scenario.devices.count)
        values = to_bytes(self._model.scored_values())
        request = TestRequest(round=round_number, samples=samples, values=values)
        return [self._roster.message(device, request, MessageType.EVALUATE) for device in self._roster.nodes]

    def pool(self, round_number: int, replies: Iterable[Message]) -> Score | None:
        """Pool the devices' scores by their samples, in the fleet's order."""
        scores = {
            device: Score(reply.metric, reply.samples)
            for device, reply in self._roster.answers(replies, TestReply)
            if reply.round == round_number
        }
        return pooled(scores[device] for device in sorted(scores))
