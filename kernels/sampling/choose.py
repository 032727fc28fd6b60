"""Chooses each row's next token. `summarize` spreads the vocabulary over the device, and `choose` has a block a row.

A score is a logit after the penalties, over the temperature. Sampling takes the token whose score plus Gumbel noise is
greatest. The noise follows from the seed, the position and the token alone, so no other row can change the choice.
"""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.instructions.ptx import dependent_launch_wait, launch_dependents
from bitlathe.kernels.sampling.operands import (
    FREQUENCY,
    HISTORY,
    MIN_P,
    POSITION,
    PRESENCE,
    REPETITION,
    SEED,
    TEMPERATURE,
    THREADS,
    TOP_K,
    TOP_P,
    Choices,
    add,
    index_of,
    ordered,
    ranked,
    reduce_over,
    unordered,
    value_of,
)

CHUNK = 1024  # tokens
TOP, BEST, MASS = 0, 1, 2  # of a chunk's summary: its top score, that token's place in it, the sum of exp(score - top)
MASS_UNIT = 2.0**40  # masses are summed as integers, so that their order does not matter


def scores_from(choices, row, first, count):
    scores = T.read(choices.logits[row, first], (count,), fill=-T.inf)
    history, temperature = choices.settings[row, HISTORY], choices.number(row, TEMPERATURE)
    if history >= 0:
        seen, repetition = T.read(choices.histories[history, first], (count,)), choices.number(row, REPETITION)
        scores = T.where(seen == 0, scores, T.where(scores > 0, scores / repetition, scores * repetition))
        penalty = choices.number(row, PRESENCE) + choices.number(row, FREQUENCY) * T.cast(seen >> 1, T.float32)
        scores = T.where(seen < 0, -T.inf, scores - T.where(seen > 1, penalty, 0.0))
    return scores * (1 / temperature if temperature > 0 else 1.0)


@bl.kernel
def summarize(choices: Choices, summaries: T.Dense[T.float32, 3]):
    rows, chunks, _ = summaries.shape
    assert chunks == T.cdiv(choices.vocabulary(), CHUNK)
    with T.grid(chunks if T.target.is_gpu else 1, rows, threads=128) as (first_chunk, row):
        launch_dependents()
        dependent_launch_wait()
        for chunk in (first_chunk,) if T.target.is_gpu else range(T.int32(chunks)):
            scores = scores_from(choices, row, chunk * CHUNK, CHUNK)
            top = T.max(scores)
            summaries[row, chunk, TOP] = top if top == top else T.inf
            summaries[row, chunk, BEST] = T.min(T.where(scores == top, T.indices(CHUNK)[0], CHUNK))
            if choices.number(row, TEMPERATURE) > 0:
                summaries[row, chunk, MASS] = T.sum(T.exp(scores - top)) if top > -T.inf else 0.0


def mixed(bits):
    """SplitMix64's step."""
    bits += T.uint64(0x9E3779B9) << 32 | 0x7F4A7C15
    bits = (bits ^ bits >> 30) * (T.uint64(0xBF58476D) << 32 | 0x1CE4E5B9)
    bits = (bits ^ bits >> 27) * (T.uint64(0x94D049BB) << 32 | 0x133111EB)
    return bits ^ bits >> 31


class Noise:
    def __init__(self, settings):
        seed = T.uint64(T.bitcast(settings[SEED + 1], T.uint32)) << 32 | T.uint64(T.bitcast(settings[SEED], T.uint32))
        self.key = mixed(mixed(seed) ^ T.uint64(settings[POSITION]))

    def added(self, score, index):
        """The rare large values come from uniform numbers near 0, where a float is fine and its logarithm is not."""
        uniform = min((T.float32(mixed(mixed(self.key + T.uint64(index))) >> 16) + 0.5) * 2.0**-48, 1 - 2.0**-24)
        exponential = uniform * (1 + uniform * (1 / 2 + uniform / 3)) if uniform < 2.0**-7 else -T.log(1 - uniform)
        return ranked(score - T.log(exponential), index)


def greatest(count, rank_of):
    return reduce_over(count, rank_of, max, T.uint64(0))


class Summary:
    def __init__(self, chunks):
        def rank_of(chunk):
            return ranked(chunks[chunk, TOP], chunk)

        self.chunks, self.count = chunks, T.int32(len(chunks))
        best = greatest(self.count, rank_of)
        self.top, self.best = value_of(best), index_of(best) * CHUNK + T.int32(chunks[index_of(best), BEST])

    def mass(self):
        def of_chunk(chunk):
            return self.chunks[chunk, MASS] * T.exp(self.chunks[chunk, TOP] - self.top)

        return reduce_over(self.count, of_chunk, add, T.float32(0))

    def below_top(self, k):
        """A score that k of the chunks reach, or all of them."""

        def if_reached(chunk):
            rivals, top = 0, self.chunks[chunk, TOP]
            for other in range(self.count):
                rivals += 1 if self.chunks[other, TOP] >= top else 0
            return top if rivals >= min(k, self.count) else -T.inf

        return reduce_over(self.count, if_reached, max, T.float32(-T.inf))


def sample_any(choices, row, summary, noise):
    """First a chunk by its mass, and then a token of that."""

    def rank_of(chunk):
        log_mass = summary.chunks[chunk, TOP] + T.log(summary.chunks[chunk, MASS])
        return noise.added(log_mass, choices.vocabulary() + chunk)

    first = (index_of(greatest(summary.count, rank_of)) - choices.vocabulary()) * CHUNK
    ranks = T.map(noise.added, scores_from(choices, row, first, CHUNK), first + T.indices(CHUNK)[0])
    return index_of(T.reduce(ranks, max, T.uint64(0)))


class Candidates:
    """The tokens that reach a cutoff, in any order. `listed` has room for the rank of every token."""

    def __init__(self, choices, row, listed, top):
        self.choices, self.row, self.listed, self.top, self.count = choices, row, listed, top, T.shared(1, T.int32)

    def collect(self, cutoff):
        width = 16 * THREADS
        T.barrier()
        self.count[0] = 0
        T.barrier()
        for first in range(0, self.choices.vocabulary(), width):
            scores = scores_from(self.choices, self.row, first, width)
            for i in T.parallel(width):
                if scores[i] >= cutoff and scores[i] > -T.inf:
                    self.listed[T.atomic_add(self.count[0], 1)] = ranked(scores[i], first + i)
        T.barrier()
        return self.count[0]

    def total_from(self, least, weight_of):
        def counted(i):
            score = value_of(self.listed[i])
            return weight_of(score) if score >= least else T.uint64(0)

        return reduce_over(self.count[0], counted, add, T.uint64(0))

    def mass_from(self, least):
        def mass_of(score):
            return T.uint64(T.exp(score - self.top) * MASS_UNIT)

        return T.float32(self.total_from(least, mass_of)) / MASS_UNIT

    def least_of_top(self, k, lowest):
        """A score, from `lowest` up, that k tokens reach, and no more but their equals. By bisection."""

        def one(score):
            return T.uint64(1)

        low, high = ordered(lowest), ordered(self.top)
        while low < high:
            middle = high - (high - low) // 2
            count = T.int32(self.total_from(unordered(middle), one))
            low, high = (middle, middle if count == k else high) if count >= k else (low, middle - 1)
        return unordered(low)

    def sample_from(self, least, noise):
        """Gives its rank."""

        def noisy(i):
            score = value_of(self.listed[i])
            return T.uint64(0) if score < least else noise.added(score, index_of(self.listed[i]))

        token = index_of(greatest(self.count[0], noisy))

        def if_chosen(i):
            return self.listed[i] if index_of(self.listed[i]) == token else T.uint64(0)

        return greatest(self.count[0], if_chosen)


def just_above(score):
    return unordered(ordered(score) + 1)


def sample_likely(choices, row, summary, noise, listed):
    """Top-p is a share of what top-k has left, as in transformers.

    Its least score is never worked out. If the tokens above the chosen one have that share already, the choice is made
    again among those. With the same noise, that ends at the token that the exact set would have given.
    """
    top_k, top_p = choices.settings[row, TOP_K], choices.number(row, TOP_P)
    by_min_p, mass = min(summary.top + T.log(choices.number(row, MIN_P)), summary.top), summary.mass()
    # All that lie below this together have less than 1 - top_p of the mass.
    by_top_p = summary.top + T.log((1 - top_p) * mass / T.float32(2 * choices.vocabulary()))
    least = summary.below_top(top_k) if top_k > 0 else min(max(by_min_p, by_top_p), summary.top)
    candidates = Candidates(choices, row, listed, summary.top)
    count, step = candidates.collect(least), 1.0
    while count < top_k and least > -T.inf:
        least, step = least - step, step * step + 1
        count = candidates.collect(least)
    if top_k > 0:
        least = candidates.least_of_top(top_k, least)
        mass = candidates.mass_from(least)
    least, chosen, is_rejected = max(least, by_min_p), T.uint64(0), True
    while is_rejected:
        chosen = candidates.sample_from(least, noise)
        least = just_above(value_of(chosen))
        is_rejected = top_p < 1 and least <= summary.top and candidates.mass_from(least) >= top_p * mass
    return index_of(chosen)


@bl.kernel
def choose(choices: Choices, summaries: T.Dense[T.float32, 3], candidates: T.Dense[T.uint64, 2]):
    """The token is -1 if a logit is NaN or too large. Only top-k, top-p and min-p need `candidates`."""
    with T.grid(len(summaries), threads=THREADS) as row:
        dependent_launch_wait()
        summary, noise = Summary(summaries[row]), Noise(choices.settings[row])
        token = summary.best if abs(summary.top) < T.inf else -1
        if token >= 0 and choices.number(row, TEMPERATURE) > 0:
            if choices.settings[row, TOP_K] > 0 or choices.number(row, TOP_P) < 1 or choices.number(row, MIN_P) > 0:
                token = sample_likely(choices, row, summary, noise, candidates[row])
            else:
                token = sample_any(choices, row, summary, noise)
        choices.results[row, 0] = token
        if token >= 0 and choices.settings[row, HISTORY] >= 0:
            choices.histories[choices.settings[row, HISTORY], token] += 2


@bl.kernel
def feed_back(given: T.Tensor[T.int32, 1], results: T.Dense[T.int32, 2], tokens: T.Dense[T.int32, 1]):
    """A step's tokens. The host has not seen those that the step before chose: -1 - i stands for that one's row i."""
    with T.grid(T.cdiv(len(tokens), 128), threads=128) as block:
        for i in T.parallel(128):
            row = 128 * block + i
            if row < len(tokens):
                tokens[row] = given[row] if given[row] >= 0 else max(results[-1 - given[row], 0], 0)
