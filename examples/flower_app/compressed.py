"""An ordinary FedAvg app. The two marked lines make its uploads about a tenth of their size."""

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from spirals import accuracy, make_data, make_model

from joulefl.flower import Decompressing, compress_updates

client = ClientApp(mods=[compress_updates(bits=2)])  # Was: ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    model, data = make_model(), make_data(context.node_config["partition-id"])
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for inputs, targets in torch.utils.data.DataLoader(data, batch_size=30):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(data)})
    return Message(
        RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message
    )


@server.main()
def main(grid, context):
    model = make_model()
    strategy = Decompressing(FedAvg(fraction_evaluate=0))  # Was: FedAvg(fraction_evaluate=0)
    result = strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=10)
    model.load_state_dict(result.arrays.to_torch_state_dict())
    inputs, targets = make_data(seed=1000).tensors
    print(f"Test accuracy {accuracy(model(inputs), targets):.3f}")
