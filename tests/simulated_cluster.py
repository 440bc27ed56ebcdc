"""Stands in for the hardware that `accept` measures: H100 nodes with noise and faults on demand."""

import numpy as np

from trainmark.accept.evidence import ALL_REDUCE, SURVEY, Measurement, Readings
from trainmark.accept.jobs import Request
from trainmark.accept.procedure import Procedure
from trainmark.accept.rounds import Journal
from trainmark.accept.verdict import Terms, judge
from trainmark.plan.options import Options
from trainmark.records.acceptance import Device, Node, Port

RATE, BANDWIDTH, REPEATS = 1000, 400, 5
#: Each doubling of the devices keeps this share of their rate.
KEPT = 0.99
HEALTHY = {"firmware": "96.00.74", "ecc_corrected": 0, "ecc_uncorrected": 0, "remapped_rows": 0}
HEALTHY |= {"awaits_remapping": False, "pcie_width": 16, "pcie_widest": 16, "pcie_generation": 5}
HEALTHY |= {"nvlinks_up": 18, "power_limit_w": 700, "shows_throttling": True}
HEALTHY |= {"seeded_outcomes": ("a", "a"), "name": "H100"}
PORT = Port(name="mlx5_0:1", state="ACTIVE", gbit_per_s=400, firmware="28.39", link_errors=0)
USUAL_READINGS = Readings(clock_mhz=1980, temperature_c=60)


class SimulatedCluster:
    def __init__(self, nodes, gpus=8, noise=0.02, seed=0):
        self.hosts = [f"node{number:03}" for number in range(nodes)]
        self.gpus, self.noise, self.random = gpus, noise, np.random.default_rng(seed)
        #: By host and index.
        self.speeds, self.devices, self.readings, self.losses = {}, {}, {}, {}
        #: By host.
        self.links, self.nodes, self.soaks, self.uuids = {}, {}, {}, {}
        self.fails = lambda job: False
        self.settings = {"model": "large"}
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
        run = Journal(journal, request, self.run).run if journal else self.run
        self.evidence = Procedure(request, Terms(**terms), self.hosts, run).carry_out()
        return judge(self.evidence, Terms(**terms), ["trainmark", "accept"])

    def run(self, jobs, nodes):
        self.rounds.append(jobs)
        return [
            Measurement(
                **job.model_dump(exclude={"duration_s"}),
                **self._values(job),
                ended_ms=1_800_000_000_000,
            )
            for job in jobs
        ]

    def _values(self, job):
        if self.fails(job):
            return {"failure": "it hung"}
        if job.work == SURVEY:
            return {"node": self._node(job.hosts[0]), "gpu_uuids": self.uuids.get(job.hosts[0], ())}
        indices = range(self.gpus) if job.device is None else [job.device]
        places = [(host, index) for host in job.hosts for index in indices]
        link = min(self.links.get(host, 1) for host in job.hosts) if job.hosts[1:] else 1
        # The noise of a whole measurement, which its repeats do not reveal.
        luck = 1 + self.noise * (self.random.normal() + 0.1 * self.random.normal(size=REPEATS))
        if job.work == ALL_REDUCE:
            by_size = {4**n: BANDWIDTH * link / (1 + 4**11 / 4**n) for n in range(6, 16)}
            values = {"rates": BANDWIDTH * link * luck, "unit": "GB/s", "bandwidths": by_size}
            return values | {"rates": values["rates"].tolist(), "device_count": len(places)}
        slowest = min(self.speeds.get(place, 1) for place in places)
        total = RATE * slowest * len(places) * KEPT ** np.log2(len(places))
        values = {
            "rates": (total * luck).tolist(),
            "unit": "samples/s",
            "device_count": len(places),
        }
        values["readings"] = [self.readings.get(place, USUAL_READINGS) for place in places]
        values |= {"settings": self.settings, "first_loss": self.losses.get(places[0], 7.0)}
        if job.duration_s:
            values |= {"rates": [total] * 20, "rate_times_ms": range(0, 600_000, 30_000)}
            values |= self.soaks.get(job.hosts[0], {})
        return values

    def _node(self, host):
        devices = [
            Device(
                **HEALTHY | {"serial": f"{host[4:]}-{index}"} | self.devices.get((host, index), {}),
                index=index,
                pci_address=f"0000:{index:02}:00.0",
            )
            for index in range(self.gpus)
        ]
        values = {"is_cpu": False, "processor": "Xeon", "memory_gb": 2000, "devices": devices}
        values |= {"versions": {"driver": "570.1", "torch": "2.11"}, "ports": (PORT, PORT)}
        return Node(**values | self.nodes.get(host, {}))
