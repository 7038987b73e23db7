"""One gradient of a trainer, outside a run."""


def gradient_of(trainer, values, device, round_number, batch, model_steps=0):
    with trainer.training(values, device, round_number, model_steps) as session:
        return session.gradient(batch)
