// GGUF's IQ1, IQ2 and IQ3 types, whose codes are the points of base/types/point_grid.hpp. All have two levels of
// scales, of which the lower is an odd number.
#include <array>
#include <bit>

#include "checkpoints/gguf_blocks.hpp"

namespace bitlathe::checkpoints {
namespace {

// Up to 16 bits of a little-endian stream.
unsigned field(Bytes bytes, int first, int count) {
  unsigned window = 0;
  for (int byte = (first + count - 1) / 8; byte >= first / 8; --byte) window = window << 8 | bytes[byte];
  return window >> first % 8 & ((1U << count) - 1);
}

Code odd(unsigned number) { return 2 * number + 1; }

// An even number of eight weights is negative, so the last sign is not stored.
unsigned with_parity(unsigned seven) { return seven | (std::popcount(seven) & 1) << 7; }

// The block's run `i` of eight codes. Those whose bit is set in `signs` are negative.
void put_eight(Parts parts, std::ptrdiff_t i, Nibbles point, unsigned signs) {
  put_nibbles(point, &parts.codes[8 * i]);
  for (int place = 0; place < 8; ++place) parts.codes[8 * i + place] |= (signs >> place & 1) << parts.grid->sign_bit;
}

// For each 32 weights: four points, their signs and a sub-scale.
void unpack_iq2_xxs(Bytes block, Parts parts) {
  keep_half(block, parts.scales);
  for (int i = 0; i < 32; ++i) {
    Bytes group = &block[2 + i / 4 * 8];
    put_eight(parts, i, parts.grid->points[group[i % 4]], with_parity(field(group, 32 + i % 4 * 7, 7)));
    parts.sub_codes[i / 4] = odd(field(group, 60, 4));
  }
}

void unpack_iq2_xs(Bytes block, Parts parts) {
  keep_half(block, parts.scales);
  for (int i = 0; i < 32; ++i) {
    put_eight(parts, i, parts.grid->points[field(block + 2, 16 * i, 9)], with_parity(field(block + 2, 16 * i + 9, 7)));
    parts.sub_codes[i / 2] = odd(field(block + 66, i / 2 * 4, 4));
  }
}

// The points' low bytes, the signs, the points' top bits, and the sub-scales.
void unpack_iq2_s(Bytes block, Parts parts) {
  keep_half(block, parts.scales);
  for (int i = 0; i < 32; ++i) {
    put_eight(parts, i, parts.grid->points[block[2 + i] | field(block + 66, 2 * i, 2) << 8], block[34 + i]);
    parts.sub_codes[i / 2] = odd(field(block + 74, i / 2 * 4, 4));
  }
}

void unpack_iq3_xxs(Bytes block, Parts parts) {
  keep_half(block, parts.scales);
  const auto point = [&](int number) { return parts.grid->points[block[2 + number]]; };
  for (int i = 0; i < 32; ++i) {
    Bytes group = &block[66 + i / 4 * 4];
    put_eight(parts, i, point(2 * i) | point(2 * i + 1) << 4, with_parity(field(group, i % 4 * 7, 7)));
    parts.sub_codes[i / 4] = odd(field(group, 28, 4));
  }
}

void unpack_iq3_s(Bytes block, Parts parts) {
  keep_half(block, parts.scales);
  const auto point = [&](int number) {
    return parts.grid->points[block[2 + number] | field(block + 66, number, 1) << 8];
  };
  for (int i = 0; i < 32; ++i) {
    put_eight(parts, i, point(2 * i) | point(2 * i + 1) << 4, block[74 + i]);
    parts.sub_codes[i / 4] = odd(field(block + 106, i / 4 * 4, 4));
  }
}

// The top bit of a point's number is the sign of the eighth, which here all 32 weights share.
void unpack_iq1_s(Bytes block, Parts parts) {
  keep_half(block, parts.scales);
  for (int i = 0; i < 32; ++i) {
    Bytes group = &block[34 + i / 4 * 2];
    const unsigned index = block[2 + i] | field(group, i % 4 * 3, 3) << 8 | field(group, 15, 1) << 11;
    put_nibbles(parts.grid->points[index], &parts.codes[8L * i]);
    parts.sub_codes[i / 4] = odd(field(group, 12, 3));
  }
}

// The scale is cut into the top nibbles of the sub-scales' four words.
void unpack_iq1_m(Bytes block, Parts parts) {
  const auto byte_of_scale = [&](int first) -> std::uint8_t { return block[first] >> 4 | (block[first + 2] & 0xF0); };
  keep_half(std::array{byte_of_scale(49), byte_of_scale(53)}.data(), parts.scales);
  for (int i = 0; i < 32; ++i) {
    put_nibbles(parts.grid->points[block[i] | field(block + 32, 4 * i, 4) << 8], &parts.codes[8L * i]);
    parts.sub_codes[i / 2] = odd(field(block + 48, i / 8 * 16 + i / 2 % 4 * 3, 3));
  }
}

constexpr std::array<BlockType, 7> types{{
    {"IQ1_S", 256, 50, {}, 256, half, {}, unpack_iq1_s, {32, 4}, "iq1"},
    {"IQ1_M", 256, 56, {}, 256, half, {}, unpack_iq1_m, {16, 4}, "iq1"},
    {"IQ2_XXS", 256, 66, {}, 256, half, {}, unpack_iq2_xxs, {32, 6}, "iq2_xxs"},
    {"IQ2_XS", 256, 74, {}, 256, half, {}, unpack_iq2_xs, {16, 6}, "iq2_xs"},
    {"IQ2_S", 256, 82, {}, 256, half, {}, unpack_iq2_s, {16, 6}, "iq2_s"},
    {"IQ3_XXS", 256, 98, {}, 256, half, {}, unpack_iq3_xxs, {32, 6}, "iq3_xxs"},
    {"IQ3_S", 256, 110, {}, 256, half, {}, unpack_iq3_s, {32, 6}, "iq3_s"},
}};

}  // namespace

std::span<const BlockType> grid_types() { return types; }

}  // namespace bitlathe::checkpoints
