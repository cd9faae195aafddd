"""Counts a pattern in text by trying every position. A halo finds the matches that cross parts."""

from typing import Any

import numpy as np

from memferry.cluster.job import Job, out, rows, whole
from memferry.memory import Array

WORK_ITEMS = 2048

SOURCE = """
kernel void count(global const uchar *text, global const uchar *pattern, long length, global long *counts,
                  long part_before, long part_rows, long part_after) {
  const long me = get_global_id(0), all = get_global_size(0);
  const long end = min(part_rows * (me + 1) / all, part_rows + part_after - length + 1);
  long found = 0;
  for (long at = part_rows * me / all; at < end; ++at) {
    long same = 0;
    while (same < length && text[part_before + at + same] == pattern[same]) ++same;
    found += same == length;
  }
  counts[me] = found;
}
"""


def job(text: Array, pattern: Array, **options: Any) -> Job:
    """Both are arrays of bytes. The result's sum is the number of matches, which may overlap."""
    if not len(pattern):
        raise ValueError("the pattern is empty")
    counts = out(WORK_ITEMS, "i8", reduce=np.add)
    haloed = rows(text, halo=len(pattern) - 1)
    return Job(SOURCE, haloed, whole(pattern), len(pattern), counts, size=lambda part: WORK_ITEMS, **options)


def make(size: int, seed: int = 0) -> tuple[Array, Array]:
    """The text is made-up words whose frequencies follow Zipf's law. The pattern is a common one."""
    random, vocabulary = np.random.default_rng(seed), 20_000
    letters = np.frombuffer(b"etaoinshrdlcumwfgypbvkjxqz", np.uint8)

    def by_rank(choices: int, count: int | tuple[int, int], offset: float) -> Array:
        weights = 1 / (np.arange(choices) + offset)
        return random.choice(choices, count, p=weights / weights.sum())

    words = letters[by_rank(len(letters), (vocabulary, 12), 4)]
    lengths = np.clip(
        np.log(np.arange(vocabulary) + 3) * 0.7 + random.normal(1, 1, vocabulary), 1, 11
    ).astype(int)
    words[np.arange(12) > lengths[:, None]] = 0
    words[np.arange(vocabulary), lengths] = ord(" ")
    text, filled = np.empty(size, np.uint8), 0
    while filled < size:
        drawn = words[by_rank(vocabulary, min(size, 1 << 18), 1)]
        more = drawn[drawn != 0][: size - filled]
        text[filled : filled + len(more)] = more
        filled += len(more)
    return text, words[20, : lengths[20] + 1].copy()


def check(result: Array, text: Array, pattern: Array) -> None:
    matches = np.ones(max(0, len(text) - len(pattern) + 1), bool)
    for offset, letter in enumerate(pattern):
        matches &= text[offset : offset + len(matches)] == letter
    np.testing.assert_equal(result.sum(), np.count_nonzero(matches))
