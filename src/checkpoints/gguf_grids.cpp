// GGUF's IQ1, IQ2 and IQ3 types, where a code stands for a point of four or eight weights. Each weight becomes a code
// of its own, in a small codebook. All have two levels of scales, of which the lower is an odd number.
#include "checkpoints/gguf_grids.hpp"

#include <array>
#include <bit>

#include "checkpoints/gguf_blocks.hpp"

namespace bitlathe::checkpoints {
namespace {

template <const std::string_view& digits>
constexpr auto points_of = [] {
  std::array<std::uint16_t, digits.size() / 4> points{};
  for (std::size_t i = 0; i < digits.size(); ++i)
    points.at(i / 4) = points.at(i / 4) * 16 + digits[i] - (digits[i] < 'a' ? '0' : 'a' - 10);
  return points;
}();

// Up to 16 bits of a little-endian stream.
unsigned field(Bytes bytes, int first, int count) {
  unsigned window = 0;
  for (int byte = (first + count - 1) / 8; byte >= first / 8; --byte) window = window << 8 | bytes[byte];
  return window >> first % 8 & ((1U << count) - 1);
}

Code odd(unsigned number) { return 2 * number + 1; }

// An even number of eight weights is negative, so the last sign is not stored.
unsigned with_parity(unsigned seven) { return seven | (std::popcount(seven) & 1) << 7; }

// Eight codes. Those whose bit is set in `upper` lie in the upper half of the codebook.
template <int bits, int in_half>
void put_eight(unsigned coordinates, unsigned upper, Code* __restrict codes) {
  for (int i = 0; i < 8; ++i) codes[i] = (coordinates >> bits * i & ((1 << bits) - 1)) + in_half * (upper >> i & 1);
}

// For each 32 weights: four points, their signs and a sub-scale.
void unpack_iq2_xxs(Bytes block, Parts parts) {
  keep_half(block, parts.scales);
  for (int i = 0; i < 32; ++i) {
    Bytes group = &block[2 + i / 4 * 8];
    put_eight<2, 3>(points_of<iq2_xxs_grid>.at(group[i % 4]), with_parity(field(group, 32 + i % 4 * 7, 7)),
                    &parts.codes[8L * i]);
    parts.sub_codes[i / 4] = odd(field(group, 60, 4));
  }
}

void unpack_iq2_xs(Bytes block, Parts parts) {
  keep_half(block, parts.scales);
  for (int i = 0; i < 32; ++i) {
    put_eight<2, 3>(points_of<iq2_xs_grid>.at(field(block + 2, 16 * i, 9)),
                    with_parity(field(block + 2, 16 * i + 9, 7)), &parts.codes[8L * i]);
    parts.sub_codes[i / 2] = odd(field(block + 66, i / 2 * 4, 4));
  }
}

// The points' low bytes, the signs, the points' top bits, and the sub-scales.
void unpack_iq2_s(Bytes block, Parts parts) {
  keep_half(block, parts.scales);
  for (int i = 0; i < 32; ++i) {
    put_eight<2, 3>(points_of<iq2_s_grid>.at(block[2 + i] | field(block + 66, 2 * i, 2) << 8), block[34 + i],
                    &parts.codes[8L * i]);
    parts.sub_codes[i / 2] = odd(field(block + 74, i / 2 * 4, 4));
  }
}

void unpack_iq3_xxs(Bytes block, Parts parts) {
  keep_half(block, parts.scales);
  const auto point = [&](int number) -> unsigned { return points_of<iq3_xxs_grid>.at(block[2 + number]); };
  for (int i = 0; i < 32; ++i) {
    Bytes group = &block[66 + i / 4 * 4];
    put_eight<4, 8>(point(2 * i) | point(2 * i + 1) << 16, with_parity(field(group, i % 4 * 7, 7)),
                    &parts.codes[8L * i]);
    parts.sub_codes[i / 4] = odd(field(group, 28, 4));
  }
}

void unpack_iq3_s(Bytes block, Parts parts) {
  keep_half(block, parts.scales);
  const auto point = [&](int number) -> unsigned {
    return points_of<iq3_s_grid>.at(block[2 + number] | field(block + 66, number, 1) << 8);
  };
  for (int i = 0; i < 32; ++i) {
    put_eight<4, 8>(point(2 * i) | point(2 * i + 1) << 16, block[74 + i], &parts.codes[8L * i]);
    parts.sub_codes[i / 4] = odd(field(block + 106, i / 4 * 4, 4));
  }
}

// A weight is -1, 0 or 1, plus or minus an eighth for all 32. Minus is plus, with the point and the sub-scale negated.
void unpack_iq1_s(Bytes block, Parts parts) {
  keep_half(block, parts.scales);
  for (int i = 0; i < 32; ++i) {
    Bytes group = &block[34 + i / 4 * 2];
    const unsigned point = points_of<iq1_grid>.at(block[2 + i] | field(group, i % 4 * 3, 3) << 8);
    const bool is_minus = field(group, 15, 1) != 0;
    put_eight<2, 0>(is_minus ? 0xAAAA - point : point, 0, &parts.codes[8L * i]);
    parts.sub_codes[i / 4] = 16 + (is_minus ? -1 : 1) * odd(field(group, 12, 3));
  }
}

// Here each point has its own sign for the eighth. The scale is cut into the top nibbles of the sub-scales' four words.
void unpack_iq1_m(Bytes block, Parts parts) {
  const auto byte_of_scale = [&](int first) -> std::uint8_t { return block[first] >> 4 | (block[first + 2] & 0xF0); };
  keep_half(std::array{byte_of_scale(49), byte_of_scale(53)}.data(), parts.scales);
  for (int i = 0; i < 32; ++i) {
    const unsigned point = points_of<iq1_grid>.at(block[i] | field(block + 32, 4 * i, 3) << 8);
    put_eight<2, 3>(point, 0xFF * field(block + 32, 4 * i + 3, 1), &parts.codes[8L * i]);
    parts.sub_codes[i / 2] = odd(field(block + 48, i / 8 * 16 + i / 2 % 4 * 3, 3));
  }
}

constexpr std::string_view iq1_s_values = "codebook:-0.875,0.125,1.125";
constexpr std::string_view iq1_m_values = "codebook:-0.875,0.125,1.125,-1.125,-0.125,0.875";
constexpr std::string_view iq2_values = "codebook:1,3.125,5.375,-1,-3.125,-5.375";
constexpr std::string_view iq3_xxs_values = "codebook:1,3,5,7,9,11,13,15.5,-1,-3,-5,-7,-9,-11,-13,-15.5";
constexpr std::string_view iq3_s_values = "codebook:1,3,5,7,9,11,13,15,-1,-3,-5,-7,-9,-11,-13,-15";

constexpr std::array<BlockType, 7> types{{
    {"IQ1_S", 256, 50, iq1_s_values, 256, half, {}, unpack_iq1_s, {32, 6, 16}},
    {"IQ1_M", 256, 56, iq1_m_values, 256, half, {}, unpack_iq1_m, {16, 4}},
    {"IQ2_XXS", 256, 66, iq2_values, 256, half, {}, unpack_iq2_xxs, {32, 6}},
    {"IQ2_XS", 256, 74, iq2_values, 256, half, {}, unpack_iq2_xs, {16, 6}},
    {"IQ2_S", 256, 82, iq2_values, 256, half, {}, unpack_iq2_s, {16, 6}},
    {"IQ3_XXS", 256, 98, iq3_xxs_values, 256, half, {}, unpack_iq3_xxs, {32, 6}},
    {"IQ3_S", 256, 110, iq3_s_values, 256, half, {}, unpack_iq3_s, {32, 6}},
}};

}  // namespace

std::span<const BlockType> grid_types() { return types; }

}  // namespace bitlathe::checkpoints
