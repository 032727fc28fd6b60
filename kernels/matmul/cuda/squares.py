"""The second half of a folded RMS norm on CUDA: a block adds up each token's squares once, for all its warps."""

import bitlathe.lang as T

FEW_TOKENS = 16  # with more, `add_squares` has run, and a token's first number is its total
IN_FLIGHT = 4  # loads of a lane for each token


class SquareTotals:
    def __init__(self, squares, warps):
        self.squares, self.warps, self.totals = squares, warps, T.shared(FEW_TOKENS, T.float32)

    def add_up(self, warp, plan):
        """The warps share out the tokens. They must meet before any calls `of`."""
        count, length = T.int32(len(self.squares)), T.int32(self.squares.shape[1])
        together = min(T.cdiv(plan.tokens, self.warps), 4)

        def four(token, first):
            is_there = token < count and first + 4 * T.lane() < length
            return T.load(self.squares[token, first + 4 * T.lane()], T.float32[4]) if is_there else T.float32[4](0)

        for first_token in range(warp, count if count <= FEW_TOKENS else 0, together * self.warps):
            tokens, totals = [first_token + i * self.warps for i in range(together)], [0.0 for _ in range(together)]
            for first in range(0, length, 128 * IN_FLIGHT):
                loaded = [[four(token, first + 128 * i) for i in range(IN_FLIGHT)] for token in tokens]
                totals = [total + sum(sum(fours)) for total, fours in zip(totals, loaded)]
            for distance in (1, 2, 4, 8, 16):
                totals = [total + T.shuffle(total, T.lane() ^ distance) for total in totals]
            for token, total in zip(tokens, totals):
                if T.lane() == 0 and token < count:
                    self.totals[token] = total

    def of(self, token):
        return self.totals[token] if len(self.squares) <= FEW_TOKENS else self.squares[token, 0]


def square_totals(epilogue, warps):
    return None if epilogue.x_squares is None else SquareTotals(epilogue.x_squares, warps)
