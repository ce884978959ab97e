"""The results of a benchmark that never ran."""

import random
from datetime import datetime
from math import exp

from sparkbuild.bench.results import Case, Contender, MeasuredStart, Results, Workload
from sparkbuild.bench.statistics import order

WORKLOAD = Workload(prompt_tokens=[2048], output_tokens=128, concurrency=[1], runs=5, rounds=4)


def simulated(seed, speeds=(1, 1), drift=0.0, labels="abcd"):
    """A start is off by about 3%, and a run by 1% more. Each turn may be slower than the last."""
    noise, turns, done = random.Random(seed), 0, []
    for number in range(WORKLOAD.rounds):
        starts = {}
        for index in order(len(speeds), number):
            turns += 1
            levels = (speeds[index] * exp(noise.gauss(0, 0.03) - drift * turns) for _ in "ab")
            prefill, decode = ([v * exp(noise.gauss(0, 0.01)) for _ in range(5)] for v in levels)
            case = Case(prompt_tokens=2048, concurrency=1, prefill=prefill, decode=decode)
            backends = {"moe": [labels[index]], "dense": [], "attention": []}
            starts[index] = MeasuredStart(
                backends=backends, reach="", output="", cases=[case], acceptance=[]
            )
        done.append([starts[index] for index in sorted(starts)])
    named = [Contender(label=x, model=x, image="", versions={}, settings="") for x in labels]
    return Results(
        started=datetime(2027, 1, 1),
        tools={},
        text="",
        workload=WORKLOAD,
        contenders=named[: len(speeds)],
        rounds=done,
    )
