"""A pipeline of over two million keys, one of which fails. It draws docs/graph.svg:

herdsctl init --nodes 2 && herdsctl up
herdsctl run examples/stuck_pipeline.py
herdsctl why report,0,0
herdsctl graph report,0,0 --output docs/graph.svg
"""

import numpy as np

import herds

READINGS = herds.KeyRange("readings", range(1_000_000))
CLEANED = herds.KeyRange("cleaned", READINGS.range)
STEPS = 1000


def clip(readings):
    return readings.clip(-3, 3)


def descend(estimate, sample):
    return estimate + 0.01 * (sample[:1000].mean() - estimate)


def parse(text):
    return float(text)


def summarize(estimate, scale, title):
    return f"{title}: {estimate * scale:.4f}"


def define(cluster):
    cluster.put(READINGS, np.random.default_rng(0).normal(size=len(READINGS)))
    cluster.map(CLEANED, clip, [READINGS], vectorized=True)
    sample = cluster.concat(("sample", 0, 0), CLEANED)
    estimate = cluster.put(("guess", 0, 0), 1.0)
    for step in range(STEPS):
        estimate = cluster.transform(("model", 0, step), descend, [estimate, sample])
    scale = cluster.transform(("scale", 1, 0), parse, [cluster.put(("setting", 1, 0), "1,5")])
    # Nobody defines the title.
    cluster.transform(("report", 0, 0), summarize, [estimate, scale, ("title", 1, 0)])


if __name__ == "__main__":
    with herds.connect() as cluster:
        define(cluster)
        cluster.fetch(("model", 0, 399))
        try:
            cluster.fetch(("scale", 1, 0))
        except herds.HerdsError as error:
            print(str(error).partition("\n")[0])
