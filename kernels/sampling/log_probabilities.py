"""Log-probabilities by the model's own logits, before any penalty or temperature."""

import bitlathe as bl
import bitlathe.lang as T
from bitlathe.kernels.sampling.operands import (
    ALTERNATIVES,
    THREADS,
    Choices,
    add,
    index_of,
    ranked,
    reduce_over,
    value_of,
)


@bl.kernel
def log_probabilities(choices: Choices):
    """Of each chosen token, and of the likeliest ones."""
    with T.grid(len(choices.logits), threads=THREADS) as row:
        logits, result, count = choices.logits[row], choices.results[row], choices.vocabulary()

        def greatest_below(limit):
            def rank_of(token):
                rank = ranked(logits[token], token)
                return rank if rank < limit else T.uint64(0)

            return reduce_over(count, rank_of, max, T.uint64(0))

        if choices.settings[row, ALTERNATIVES] >= 0 and result[0] >= 0:
            rank = greatest_below(~T.uint64(0))
            top = value_of(rank)

            def mass_of(token):
                return T.exp(logits[token] - top)

            log_mass = T.log(reduce_over(count, mass_of, add, T.float32(0)))
            result[1] = T.bitcast(logits[result[0]] - top - log_mass, T.int32)
            for place in range(1, choices.settings[row, ALTERNATIVES] + 1):
                if place > 1:
                    rank = greatest_below(rank)
                result[2 * place] = index_of(rank)
                result[2 * place + 1] = T.bitcast(value_of(rank) - top - log_mass, T.int32)
