"""The same job under joulefl's strategy, which chooses each round's devices, batches, bits and clocks."""

from flwr.serverapp import ServerApp
from spirals import accuracy, make_data, make_model
from torch.nn.functional import cross_entropy

import joulefl
from joulefl.client.app import Local, make_client_app
from joulefl.core.loader import load_scenario
from joulefl.server.strategy import JouleStrategy

TASK = f"{__file__}:make_task"


def make_task():
    train, test = make_data(seed=0, count=2400), make_data(seed=1000)
    return joulefl.Task(
        model=make_model, loss=cross_entropy, metric=accuracy, train=train, test=test, ceiling=1
    )


client = make_client_app(Local(task=TASK))
server = ServerApp()


@server.main()
def main(grid, context):
    scenario = load_scenario("mnist", {"task.factory": TASK, "devices.count": 4, "targets.accuracy": 0.95})
    strategy = JouleStrategy(scenario)
    result = strategy.start(grid)
    model = make_model()
    model.load_state_dict(result.arrays.to_torch_state_dict())
    inputs, targets = make_data(seed=1000).tensors
    print(f"Test accuracy {accuracy(model(inputs), targets):.3f}")
    print(f"Modelled energy {strategy.totals.energy_j:.3g} J")
