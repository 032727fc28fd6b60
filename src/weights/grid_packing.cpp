#include "weights/grid_packing.hpp"

#include <bit>
#include <cstring>

#include "base/support/integers.hpp"
#include "weights/packing.hpp"

namespace bitlathe {
namespace {

constexpr Nibbles each_code = 0x11111111;
constexpr int last_code = 28;  // its first bit

// Where the parts of one row lie in a piece.
struct PieceLayout {
  explicit PieceLayout(const PointGrid& grid)
      : points(32 / grid.length),
        high_bits(grid.index_bits() - 8),
        has_parity(grid.has_even_signs()),
        signs(tile_rows * points / 4),
        highs(signs + (grid.sign_bit >= 0 ? tile_rows : 0)),
        high_size(has_parity ? 0 : points * high_bits / 8),
        words(highs + tile_rows * high_size / 4) {}

  int points;
  int high_bits;       // of an index, above its low byte
  bool has_parity;     // then the one high bit stands in for the last sign
  std::int64_t signs;  // these two count words
  std::int64_t highs;
  std::int64_t high_size;  // bytes
  std::int64_t words;
};

// Calls visit(a piece's first word, the row within it, the first of those 32 codes).
void each_run(const Scheme& scheme, std::int64_t rows, const PieceLayout& layout, const auto& visit) {
  const std::int64_t pieces = scheme.columns / 32;
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t piece = 0; piece < pieces; ++piece)
      visit((row / tile_rows * pieces + piece) * layout.words, row % tile_rows, row * scheme.columns + 32 * piece);
  }
}

}  // namespace

std::int64_t piece_words(const PointGrid& grid) { return PieceLayout(grid).words; }

std::vector<std::uint32_t> packed_points(const Scheme& scheme, const Slab& slab) {
  const PointGrid& grid = *scheme.grid;
  const PieceLayout layout(grid);
  std::vector<std::uint32_t> words(ceil_div(slab.rows, tile_rows) * scheme.columns / 32 * layout.words);
  each_run(scheme, slab.rows, layout, [&](std::int64_t piece, std::int64_t row, std::int64_t first) {
    std::uint32_t highs = 0;
    const auto put_point = [&](int number, Nibbles point) {
      const auto index = static_cast<unsigned>(grid.index_of(point));
      words[piece + number / 4 * tile_rows + row] |= (index & 255) << number % 4 * 8;
      highs |= index >> 8 << number * layout.high_bits;
    };
    for (int run = 0; run < 4; ++run) {
      Nibbles codes = nibbles_of(std::span(slab.codes).subspan(first + 8L * run).first<8>());
      if (grid.sign_bit >= 0) {
        const Nibbles signs = codes >> grid.sign_bit & each_code;
        words[piece + layout.signs + row] |= (layout.has_parity ? signs & ~(1U << last_code) : signs) << run;
        codes ^= signs << grid.sign_bit;
      }
      if (grid.length == 8) put_point(run, codes);
      for (int half = 0; half < 2 && grid.length == 4; ++half)
        put_point(2 * run + half, codes >> 4 * half & 0x0F0F0F0F);
    }
    if (layout.has_parity) words[piece + layout.signs + row] |= highs << last_code;
    std::memcpy(reinterpret_cast<std::byte*>(words.data() + piece + layout.highs) + row * layout.high_size, &highs,
                layout.high_size);
  });
  return words;
}

void unpack_points(const Scheme& scheme, std::span<const std::uint32_t> words, Slab& slab) {
  const PointGrid& grid = *scheme.grid;
  const PieceLayout layout(grid);
  each_run(scheme, slab.rows, layout, [&](std::int64_t piece, std::int64_t row, std::int64_t first) {
    const std::uint32_t all_signs = grid.sign_bit >= 0 ? words[piece + layout.signs + row] : 0;
    std::uint32_t highs = layout.has_parity ? all_signs >> last_code : 0;
    std::memcpy(&highs, std::as_bytes(words.subspan(piece + layout.highs)).data() + row * layout.high_size,
                layout.high_size);
    const auto point = [&](int number) {
      const unsigned low = words[piece + number / 4 * tile_rows + row] >> number % 4 * 8 & 255;
      return grid.points[low | (highs >> number * layout.high_bits & ((1U << layout.high_bits) - 1)) << 8];
    };
    for (int run = 0; run < 4; ++run) {
      Nibbles signs = all_signs >> run & (layout.has_parity ? each_code >> 4 : each_code);
      if (layout.has_parity) signs |= static_cast<Nibbles>(std::popcount(signs) % 2) << last_code;
      const Nibbles magnitudes = grid.length == 8 ? point(run) : point(2 * run) | point(2 * run + 1) << 4;
      put_nibbles(magnitudes | signs << std::max(grid.sign_bit, 0), &slab.codes[first + 8L * run]);
    }
  });
}

}  // namespace bitlathe
