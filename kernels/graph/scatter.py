"""A scatter that combines. Lines go to different places, but the turns of one line may not, and so come in order."""

import bitlathe.lang as T
from bitlathe.kernels.graph.functions import Index


class Scatter:
    def __init__(self, sizes, block_lines):
        (self.lines, self.turns), self.block_lines = sizes, block_lines
        self.blocks = T.cdiv(self.lines, block_lines)

    def run(self, block, wait, update):
        first = Index(block) * self.block_lines
        wait()
        for turn in range(Index(self.turns)):
            for line in range(first + T.thread_index(), min(first + self.block_lines, self.lines), T.block_size()):
                update(line, turn)
