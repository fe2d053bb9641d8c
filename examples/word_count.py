"""Word count as map, shuffle and reduce: `python word_count.py [FILE...]`.

Each text's kernel has one output for each reducer, so a count travels only to the PE that adds it.
"""

import re
import sys
import zlib
from collections import Counter
from pathlib import Path

import herds


def words(text):
    return re.findall(r"\w+", text.lower())


def count(text, reducers):
    parts = [Counter() for _ in range(reducers)]
    for word, n in Counter(words(text)).items():
        parts[zlib.crc32(word.encode()) % reducers][word] = n  # `hash` differs between processes.
    return parts


def add(*counters):
    total = Counter()
    for counter in counters:
        total.update(counter)
    return total


def word_count(cluster, texts):
    outputs = []
    for i, text in enumerate(texts):
        source = cluster.put(("text", i, 0), text)
        parts = [(f"part {r}", i, 0) for r in range(cluster.npes)]
        outputs.append(cluster.transform(parts, count, [source], args=[len(parts)]))
    totals = [
        cluster.transform(("total", r, 0), add, parts)
        for r, parts in enumerate(zip(*outputs, strict=True))
    ]
    return add(*cluster.fetch(totals))


if __name__ == "__main__":
    paths = map(Path, sys.argv[1:]) if sys.argv[1:] else Path(__file__).parent.glob("*.py")
    texts = [path.read_text(encoding="utf-8", errors="replace") for path in paths]
    with herds.local(2) as cluster:
        counts = word_count(cluster, texts)

    assert counts == Counter(words(" ".join(texts)))
    print(f"{counts.total():,} words in {len(texts)} files, {len(counts):,} of them different")
    for word, n in counts.most_common(5):
        print(f"{n:8,} {word}")
