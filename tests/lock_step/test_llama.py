import torch


def test_llama_trains_in_lock_step_with_the_reference(replay_of):
    replay = replay_of("llama31_8b")
    answer, tokens = replay.answer, torch.from_numpy(replay.arrays("batches")["tokens"]).long()

    def initial_value(name, shape):
        noise = replay.noise(name, shape)
        return noise * 0.08 if len(shape) > 1 else 1 + noise * 0.1

    length = {"max_length": tokens.shape[1] - 1}
    replay.start(answer["batch_size"], initial_value, length, quick=True)
    batches = iter(tokens.split(answer["batch_size"]))

    replay.check("losses", replay.train(batches), answer["losses"], 2e-5)
    replay.check("loss_after", replay.loss_after(batches), answer["loss_after"], 2e-5)
    changes = replay.arrays("changes")
    assert changes.keys() == replay.parameter_names()
    replay.check_tensors("changes", replay.changes(at_most=1021), changes, 2e-3)
