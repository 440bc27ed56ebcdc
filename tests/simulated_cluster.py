"""Stands in for the hardware that `accept` measures: H100 nodes with noise and faults on demand."""

import numpy as np

from trainmark.accept.evidence import ALL_REDUCE, SURVEY, AllReduceTiming, Terms
from trainmark.accept.procedure import Procedure
from trainmark.accept.request import Request
from trainmark.accept.rounds import Journal
from trainmark.accept.verdict import judge
from trainmark.plan.options import Options
from trainmark.records.acceptance import Device, Node, Port
from trainmark.records.measurement import GpuReadings, Measurement, StepTimes

THROUGHPUT, BANDWIDTH, REPEATS = 1000, 400, 5
#: Each doubling of the devices keeps this share of their throughput.
KEPT = 0.99
HEALTHY_GPU = {
    "name": "H100",
    "firmware": "96.00.74",
    "ecc_corrected": 0,
    "ecc_uncorrected": 0,
    "remapped_rows": 0,
    "awaits_remapping": False,
    "pcie_width": 16,
    "pcie_widest": 16,
    "pcie_generation": 5,
    "nvlinks_up": 18,
    "power_limit_w": 700,
    "shows_throttling": True,
    "seeded_outcomes": ("a", "a"),
}
PORT = Port(name="mlx5_0:1", state="ACTIVE", gbit_per_s=400, firmware="28.39", link_errors=0)
USUAL_READINGS = GpuReadings(clock_mhz=1980, temperature_c=60)
#: It began one second into 1970. Each job gets a copy with its repeats, readings and loss.
MEASUREMENT = Measurement(
    benchmark="bert",
    status="success",
    wall_s=10,
    time_to_train_s=None,
    steps=REPEATS,
    epochs=0,
    samples_trained=10 * THROUGHPUT,
    sample_unit="samples",
    eval_samples=0,
    metrics={},
    targets={},
    samples_per_s=THROUGHPUT,
    samples_per_s_per_device=THROUGHPUT,
    phases_s={},
    platform="DGXH100",
    model="large",
    world_size=1,
    device_count=1,
    batch_size=1,
    accumulation=1,
    global_batch_size=1,
    precision="bf16",
    loader="synthetic",
    compiled=False,
    seed=0,
    data=None,
    versions={},
    command=[],
    submittable=False,
    not_submittable_because=[],
    device_name="H100",
    step_time_s=StepTimes(),
    repeat_samples_per_s=(),
    started_ms=1000,
)


class SimulatedCluster:
    """Runs the real procedure and checks, and makes up only the result of each job.

    `noise` is the standard deviation of a whole measurement. With `heavy_tails` it follows
    Student's t with 3 degrees of freedom. With `drift`, nodes get slower from round to round, as
    when a room warms up: each by a share between none and twice `drift`.
    """

    def __init__(self, nodes, gpus=8, noise=0.02, seed=0, heavy_tails=False, drift=0):
        self.hosts = [f"node{number:03}" for number in range(nodes)]
        self.gpus, self.noise, self.heavy_tails = gpus, noise, heavy_tails
        self.random = np.random.default_rng(seed)
        self.drifts = {host: self.random.uniform(0, 2 * drift) for host in self.hosts if drift}
        #: Faults by host and index.
        self.speeds, self.devices, self.readings, self.losses = {}, {}, {}, {}
        #: Faults by host.
        self.links, self.nodes, self.uuids, self.burn_ins, self.new_errors = {}, {}, {}, {}, {}
        self.fails = lambda job: False
        self.settings = {"model": "large"}
        self.message_powers = range(6, 16)
        self.rounds = []

    def accept(
        self, benchmarks=("bert",), each=("gpu", "node", "pair"), soak_s=0, journal=None, **terms
    ):
        request = Request(
            options=Options(),
            benchmarks={name: name for name in benchmarks},
            heaviest=benchmarks[0],
            each=each,
            soak_s=soak_s,
        )
        run = Journal(journal, request, self.run_round).run_round if journal else self.run_round
        self.evidence = Procedure(request, Terms(**terms), self.hosts, run).carry_out()
        return judge(self.evidence, ["trainmark", "accept"])

    def run_round(self, jobs, nodes):
        self.rounds.append(jobs)
        return [job.result(**self._found(job), ended_ms=1_800_000_000_000) for job in jobs]

    def node(self, host):
        devices = []
        for index in range(self.gpus):
            fields = {"serial": f"{host[4:]}-{index}", "pci_address": f"0000:{index:02}:00.0"}
            fields |= HEALTHY_GPU | self.devices.get((host, index), {})
            devices.append(Device(index=index, **fields))
        fields = {"is_cpu": False, "processor": "Xeon", "memory_gb": 2000, "devices": devices}
        fields |= {"versions": {"driver": "570.1", "torch": "2.11"}, "ports": (PORT, PORT)}
        return Node(**fields | self.nodes.get(host, {}))

    def _found(self, job):
        first_host = job.hosts[0]
        if self.fails(job):
            return {"failure": "it hung"}
        if job.work == SURVEY:
            return {"node": self.node(first_host), "gpu_uuids": self.uuids.get(first_host, ())}
        indices = range(self.gpus) if job.device is None else [job.device]
        places = [(host, index) for host in job.hosts for index in indices]
        found = {"device_count": len(places)}
        if job.work == ALL_REDUCE:
            return found | {"all_reduce": self._all_reduce(job)}
        if job.duration_s:
            found["new_errors"] = self.new_errors.get(first_host, ())
        return found | {"measurement": self._measurement(job, places), "settings": self.settings}

    def _luck(self, job):
        """Return a factor for each repeat. Most noise is common to all, so they do not show it."""
        if self.heavy_tails:
            common = np.clip(self.random.standard_t(3) / np.sqrt(3), -20, 20)
        else:
            common = self.random.normal()
        drifted = (1 - self.drifts.get(job.hosts[0], 0)) ** (len(self.rounds) - 2)
        return drifted * (1 + self.noise * (common + 0.1 * self.random.normal(size=REPEATS)))

    def _all_reduce(self, job):
        link = min(self.links.get(host, 1) for host in job.hosts) if len(job.hosts) > 1 else 1
        sizes = [4**power for power in self.message_powers]
        by_size = {size: BANDWIDTH * link / (1 + 4**11 / size) for size in sizes}
        repeats = BANDWIDTH * link * self._luck(job)
        return AllReduceTiming(repeats=repeats.tolist(), by_size=by_size)

    def _measurement(self, job, places):
        slowest = min(self.speeds.get(place, 1) for place in places)
        total = THROUGHPUT * slowest * len(places) * KEPT ** np.log2(len(places))
        fields = {
            "repeat_samples_per_s": tuple((total * self._luck(job)).tolist()),
            "typical_readings": tuple(self.readings.get(place, USUAL_READINGS) for place in places),
            "first_loss": self.losses.get(places[0], 7.0),
        }
        if job.duration_s:
            fields["repeat_samples_per_s"] = tuple(self.burn_ins.get(job.hosts[0], [total] * 20))
            fields["repeat_ends_s"] = tuple(30.0 * repeat + 29 for repeat in range(20))
        return MEASUREMENT.model_copy(update=fields)
