"""Intel's AMX: eight tile registers, each of up to 16 rows of 64 bytes.

The portable bodies keep the registers in a local array. A tile's address must be in a register, so loads and stores
put it in their result, which means nothing else.
"""

import bitlathe.lang as T
from bitlathe.kernels.instructions.cpu import signed_field

ROWS, WORDS = 16, 16


@T.instruction
def configure_tiles(description: T.place, file: T.place):
    T.x86("ldtilecfg {description}", needs="amx")
    T.store(file, T.int32(0))


@T.instruction
def read_configuration(description: T.place):
    """All zeros if there is none, and configuring with that releases the tiles."""
    T.x86("sttilecfg {description}", needs="amx")
    T.store(description, T.int32[16](0))


def tiles_at(file):
    return T.view(file, (8, ROWS, WORDS), T.int32)


@T.instruction
def clear_tile(file: T.place, tile):
    T.x86("tilezero %tmm{tile}", needs="amx")
    for i in range(ROWS * WORDS):
        tiles_at(file)[tile, i // WORDS, i % WORDS] = 0


@T.instruction
def load_tile(file: T.place, tile, rows, words, source: T.place, stride):
    T.x86("lea {source}, {result}; tileloadd ({result},{stride}), %tmm{tile}", needs="amx")
    for row in range(rows):
        for i in range(words):
            tiles_at(file)[tile, row, i] = T.view(source, (ROWS * 64,), T.int32)[row * stride // 4 + i]
    return T.int64(0)


@T.instruction
def store_tile(file: T.place, tile, target: T.place, stride):
    T.x86("lea {target}, {result}; tilestored %tmm{tile}, ({result},{stride})", needs="amx")
    for row in range(ROWS):
        for i in range(WORDS):
            T.view(target, (ROWS * 64,), T.int32)[row * stride // 4 + i] = tiles_at(file)[tile, row, i]
    return T.int64(0)


@T.instruction
def add_byte_products(file: T.place, c, a, b, k_words):
    """c += a @ b in int32. A word of a or b has four signed bytes, neighbours along K."""
    T.x86("tdpbssd %tmm{b}, %tmm{a}, %tmm{c}", needs="amx")
    tiles = tiles_at(file)
    for m in range(ROWS):
        for k in range(k_words):
            for n in range(WORDS):
                left, right = tiles[a, m, k], tiles[b, k, n]
                tiles[c, m, n] += sum(signed_field(left, i, 8) * signed_field(right, i, 8) for i in range(4))


@T.instruction
def add_bfloat16_products(file: T.place, c, a, b, k_words):
    """The same in float32, with two bfloat16 a word. The hardware takes subnormal numbers for zeros."""
    T.x86("tdpbf16ps %tmm{b}, %tmm{a}, %tmm{c}", needs="amx")
    tiles = tiles_at(file)
    for m in range(ROWS):
        for k in range(k_words):
            for n in range(WORDS):
                left, right = halves_of(tiles[a, m, k]), halves_of(tiles[b, k, n])
                total = T.bitcast(tiles[c, m, n], T.float32) + left[0] * right[0] + left[1] * right[1]
                tiles[c, m, n] = T.bitcast(total, T.int32)


def halves_of(word):
    return [T.bitcast(bits, T.float32) for bits in (word << 16, word >> 16 << 16)]


@T.instruction
def round_to_pairs(low, high, order):
    """Two vectors of finite floats as bfloat16, side by side in each word. `order` is `pair_order()`."""
    T.x86("vcvtne2ps2bf16 {low}, {high}, {result}; vpermw {result}, {order}, {result}", needs="amx")
    words = [T.bitcast(values, T.uint32[WORDS]) for values in (low, high)]
    rounded = [bits + 0x7FFF + (bits >> 16 & 1) >> 16 for bits in words]
    return T.bitcast(rounded[0] | rounded[1] << 16, T.int32[WORDS])


def pair_order():
    return T.int32[WORDS]([i | WORDS + i << 16 for i in range(WORDS)])


class Tiles:
    """Registers 0 to 3 are accumulators, 4 and 5 hold x, and 6 and 7 weights. `k_words` is K in 32-bit words."""

    def __init__(self, k_words):
        self.k_words, self.file = k_words, T.local(8 * ROWS * WORDS, T.int32)
        self.shapes = [(ROWS if tile < 6 else k_words, k_words if tile // 2 == 2 else WORDS) for tile in range(8)]
        description, self.found = T.local(64, T.uint8), T.local(64, T.uint8)
        read_configuration(self.found[0])
        T.store(description[0], T.int32[16]([1 if i == 0 else 0 for i in range(16)]))  # the palette
        for tile, (rows, words) in enumerate(self.shapes):
            description[16 + 2 * tile], description[48 + tile] = 4 * words, rows
        configure_tiles(description[0], self.file[0])

    def release(self):
        """Other libraries configure a thread's tiles once, and count on finding them so."""
        configure_tiles(self.found[0], self.file[0])

    def clear(self, tile):
        clear_tile(self.file[0], tile)

    def load(self, tile, source: T.place, stride):
        load_tile(self.file[0], tile, self.shapes[tile][0], self.shapes[tile][1], source, T.int64(stride))

    def store(self, tile, target: T.place, stride):
        store_tile(self.file[0], tile, target, T.int64(stride))

    def add_products(self, c, a, b, dtype):
        (add_byte_products if dtype == T.int8 else add_bfloat16_products)(self.file[0], c, a, b, self.k_words)
