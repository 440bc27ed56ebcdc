import json

from safetensors.numpy import save_file

from support import write_tfrecord
from trainmark.benchmarks.bert.loader import pack_samples
from trainmark.benchmarks.bert.shards import open_shard
from trainmark.data.text.packing import place


def test_bert_trains_in_lock_step_with_the_reference(replay_of, tmp_path):
    replay = replay_of("bert")
    answer, initial, size = replay.answer, replay.arrays("initial"), replay.answer["batch_size"]
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/config.json").write_text(json.dumps(answer["config"]))
    contiguous = {name: array.copy(order="C") for name, array in initial.items()}
    save_file(contiguous, tmp_path / "weights/model.safetensors")
    trainer = replay.start(size, weights=tmp_path / "weights")

    fields = replay.arrays("batches")
    rows = range(len(fields["input_ids"]))
    examples = [{name: field[row].tolist() for name, field in fields.items()} for row in rows]
    write_tfrecord(tmp_path / "rows.tfrecord", examples)
    samples = open_shard(tmp_path / "rows.tfrecord").read(rows)
    batches = (
        place(pack_samples(samples[first : first + size], "cpu"), trainer.workload.device)
        for first in rows[::size]
    )

    replay.check("losses", replay.train(batches), answer["losses"], 2e-5)
    replay.check("loss_after", replay.loss_after(batches), answer["loss_after"], 2e-5)
    final = replay.arrays("final")
    assert final.keys() == replay.parameter_names()
    # Softmax ignores the keys' bias, so LAMB moves it by rounding errors alone.
    changes = {name: final[name] - initial[name] for name in final if "key.bias" not in name}
    replay.check_tensors("changes", replay.changes(), changes, 2e-3)
