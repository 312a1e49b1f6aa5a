"""Pods of mixed sizes come and go on a machine, and those that could be aligned are counted."""

import math
import random
from typing import NamedTuple

from tests.kit.machines import CPU, GPU, HCA


class Tally(NamedTuple):
    # Of the containers that asked for all three resources.
    admitted: int
    could_be_aligned: int
    aligned: int

    @property
    def percent(self):
        return 100 * self.aligned / self.could_be_aligned


def _request(dice, machine):
    """Three in five want GPUs with their HCAs and CPUs. CPUs do not tell how many GPUs."""
    gpus, cpus = dice.choice([1, 2, 4]), dice.choice([4, 8, 16])
    hcas = math.ceil(gpus * len(machine.spots[HCA]) / len(machine.spots[GPU]))
    whole = {GPU: gpus, HCA: hcas, CPU: cpus}
    wanted = dice.choice([whole, whole, whole, {GPU: dice.choice([1, 2])}, {CPU: cpus}])
    return dict(dice.sample(sorted(wanted.items()), len(wanted)))


def turnover(kubelet, machine, containers, seed=1):
    """Pods end at random, and also when the next does not fit. Nothing tells the daemon of that."""
    dice, running, tally = random.Random(seed), [], [0, 0, 0]

    def end_one():
        kubelet.end(running.pop(dice.randrange(len(running))))

    for number in range(containers):
        wanted = _request(dice, machine)
        while running and dice.random() < 0.3:
            end_one()
        while any(len(kubelet.free(name)) < count for name, count in wanted.items()):
            end_one()
        free = {name: kubelet.free(name) for name in wanted}
        running.append(f"ml/pod{number}")
        given = kubelet.start_container(running[-1], wanted)
        if len(wanted) > 1:
            tally[0] += 1
            tally[1] += machine.has_aligned_set(free, wanted)
            tally[2] += machine.is_aligned(given)
    return Tally(*tally)
