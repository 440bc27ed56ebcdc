"""Slurm signals every process of a job, also a loader's worker that is only just starting."""

import os
import signal

import pytest
import torch

from trainmark.data.prefetch import prefetch
from trainmark.launch.signals import handling_stop_signals
from trainmark.processes import STOP_SIGNALS


@pytest.mark.parametrize("number", STOP_SIGNALS, ids=lambda number: number.name)
def test_a_worker_outlives_a_signal_that_comes_as_it_starts(monkeypatch, tmp_path, number):
    def send_signal(seed):
        (tmp_path / f"signalled_{os.getpid()}").touch()
        os.kill(os.getpid(), number)

    # torch seeds a worker after making SIGTERM fatal to it, and before our own set-up.
    monkeypatch.setattr(torch, "manual_seed", send_signal)
    with handling_stop_signals(lambda number: None):
        assert list(prefetch(str, range(4), workers=2)) == ["0", "1", "2", "3"]
    assert len(list(tmp_path.glob("signalled_*"))) == 2


def test_a_signal_that_comes_while_workers_start_still_reaches_the_run():
    def keys():
        os.kill(os.getpid(), signal.SIGTERM)
        yield from range(2)

    heard = []
    with handling_stop_signals(heard.append):
        assert list(prefetch(str, keys(), workers=1)) == ["0", "1"]
    assert heard == [signal.SIGTERM]
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, []) & set(STOP_SIGNALS)
