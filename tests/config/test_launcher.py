import pytest

from trainmark import InputError
from trainmark.config.launcher import expand_hosts, launched_placement

SLURM = {
    "SLURM_JOB_ID": "41",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2)",
    "SLURM_STEP_NODELIST": "dgx[07-08]",
}


@pytest.mark.parametrize(
    ("nodes", "hosts"),
    [("a", "a"), ("n[09-10,7],m1", "n09 n10 n7 m1"), ("r[2,3]-n[5-6]", "r2-n5 r2-n6 r3-n5 r3-n6")],
)
def test_host_lists_are_expanded(nodes, hosts):
    assert expand_hosts(nodes) == hosts.split()


def test_slurm_jobs_that_share_a_node_get_different_ports():
    placement = launched_placement(SLURM)
    assert (placement.rank, placement.local_rank, placement.nodes) == (9, 1, 2)
    assert placement.rendezvous.startswith("tcp://dgx07:")
    jobs = ({**SLURM, "SLURM_JOB_ID": str(job)} for job in range(1000))
    assert len({launched_placement(job).rendezvous for job in jobs}) == 1000


def test_torchrun_under_srun_wins():
    torchrun = {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "a", "MASTER_PORT": "1"}
    assert launched_placement({**SLURM, **torchrun, "LOCAL_WORLD_SIZE": "2"}).rank == 3


def test_a_batch_script_is_not_a_rank():
    assert launched_placement({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) is None


def test_uneven_nodes_are_refused():
    with pytest.raises(InputError, match="unevenly"):
        launched_placement({**SLURM, "SLURM_STEP_TASKS_PER_NODE": "10,6"})
