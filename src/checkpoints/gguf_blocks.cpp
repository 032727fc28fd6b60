// ggml's blocks as codes, scales and offsets.
#include "checkpoints/gguf_blocks.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/support/error.hpp"

namespace bitlathe::checkpoints {

namespace {

// A run of bytes gives its lowest fields to as many codes, then its next fields to the next codes, and so on. They
// become the codes' bits from `low` on.
template <int bits, int run>
void add_plane(Bytes bytes, Code* __restrict codes, int count, int low = 0) {
  for (int first = 0; first < count; first += run) {
    const int shift = first / run % (8 / bits) * bits;
    Bytes plane = bytes + static_cast<std::ptrdiff_t>(first / run / (8 / bits)) * run;
    for (int i = 0; i < run; ++i) codes[first + i] |= (plane[i] >> shift & ((1 << bits) - 1)) << low;
  }
}

// From value + 2^(bits - 1) to two's complement.
void make_signed(Code* codes, int count, int bits) {
  for (int i = 0; i < count; ++i) codes[i] ^= 1 << (bits - 1);
}

// d, m if it has one, the fifth bits if it has them, and the nibbles.
template <int bits, bool has_offset, bool is_signed = !has_offset>
void unpack_small(Bytes block, Parts parts) {
  constexpr int tables = has_offset ? 4 : 2;
  keep_half(block, parts.scales);
  if (has_offset) keep_half(block + 2, parts.offsets);
  add_plane<4, 16>(block + tables + (bits == 5 ? 4 : 0), parts.codes, 32);
  if (bits == 5) add_plane<1, 1>(block + tables, parts.codes, 32, 4);
  if (is_signed) make_signed(parts.codes, 32, bits);
}

void unpack_q8_0(Bytes block, Parts parts) {
  keep_half(block, parts.scales);
  add_plane<8, 32>(block + 2, parts.codes, 32);
}

void unpack_q2_k(Bytes block, Parts parts) {
  keep_half(block + 80, parts.scales);
  keep_half(block + 82, parts.offsets, true);
  std::copy_n(block, 16, parts.sub_codes);
  add_plane<2, 32>(block + 16, parts.codes, 256);
}

void unpack_q3_k(Bytes block, Parts parts) {
  keep_half(block + 108, parts.scales);
  add_plane<4, 8>(block + 96, parts.sub_codes, 16);
  add_plane<2, 4>(block + 104, parts.sub_codes, 16, 4);
  add_plane<2, 32>(block + 32, parts.codes, 256);
  add_plane<1, 32>(block, parts.codes, 256, 2);
  make_signed(parts.codes, 256, 3);
}

// Twelve bytes hold six bits of a scale and of an offset for each group. The last four groups borrow the top two bits
// of the first eight bytes.
template <int bits>
void unpack_q4_k(Bytes block, Parts parts) {
  keep_half(block, parts.scales);
  keep_half(block + 2, parts.offsets, true);
  Bytes six = block + 4;
  for (int i = 0; i < 4; ++i) {
    parts.sub_codes[i] = (six[i] & 63) | (six[i + 4] & 63) << 6;
    parts.sub_codes[i + 4] = (six[i + 8] & 15) | six[i] >> 6 << 4 | (six[i + 8] >> 4 | six[i + 4] >> 6 << 4) << 6;
  }
  add_plane<4, 32>(block + (bits == 5 ? 48 : 16), parts.codes, 256);
  if (bits == 5) add_plane<1, 32>(block + 16, parts.codes, 256, 4);
}

void unpack_q6_k(Bytes block, Parts parts) {
  keep_half(block + 208, parts.scales);
  for (int i = 0; i < 16; ++i) parts.sub_codes[i] = block[192 + i] ^ 0x80;
  add_plane<4, 64>(block, parts.codes, 256);
  add_plane<2, 32>(block + 128, parts.codes, 256, 4);
  make_signed(parts.codes, 256, 6);
}

void unpack_iq4_xs(Bytes block, Parts parts) {
  keep_half(block, parts.scales);
  add_plane<4, 1>(block + 4, parts.sub_codes, 8);
  add_plane<2, 1>(block + 2, parts.sub_codes, 8, 4);
  add_plane<4, 16>(block + 8, parts.codes, 256);
}

void unpack_tq2_0(Bytes block, Parts parts) {
  keep_half(block + 64, parts.scales);
  add_plane<2, 32>(block, parts.codes, 256);
}

// A byte is a fraction of 256, whose digits in base 3 go to every `run`-th code.
template <int run, int digits>
void add_trits(Bytes bytes, Code* __restrict codes) {
  for (int i = 0; i < run; ++i) {
    for (int digit = 0, rest = bytes[i]; digit < digits; ++digit, rest = rest * 3 % 256)
      codes[digit * run + i] = rest * 3 / 256;
  }
}

void unpack_tq1_0(Bytes block, Parts parts) {
  keep_half(block + 52, parts.scales);
  add_trits<32, 5>(block, parts.codes);
  add_trits<16, 5>(block + 32, parts.codes + 160);
  add_trits<4, 4>(block + 48, parts.codes + 240);
}

void unpack_nvfp4(Bytes block, Parts parts) {
  if (*std::max_element(block, block + 4) >= 0x7F) throw value_error("a block's scale is negative or not a number");
  std::memcpy(parts.scales, block, 4);
  add_plane<4, 8>(block + 4, parts.codes, 64);
}

void unpack_mxfp4(Bytes block, Parts parts) {
  if (block[0] == 0xFF) throw value_error("a block's scale is 2^128, which no float32 holds");
  *parts.scales = std::byte{block[0]};
  add_plane<4, 16>(block + 1, parts.codes, 32);
}

constexpr std::string_view nonlinear = "codebook:-127,-104,-83,-65,-49,-35,-22,-10,1,13,25,38,53,69,89,113";

constexpr std::array<BlockType, 16> block_types{{
    {"Q4_0", 32, 18, "int4", 32, half, {}, unpack_small<4, false>},
    {"Q4_1", 32, 20, "uint4", 32, half, half, unpack_small<4, true>},
    {"Q5_0", 32, 22, "int5", 32, half, {}, unpack_small<5, false>},
    {"Q5_1", 32, 24, "uint5", 32, half, half, unpack_small<5, true>},
    {"Q8_0", 32, 34, "int8", 32, half, {}, unpack_q8_0},
    {"Q2_K", 256, 84, "uint2", 256, half, half, unpack_q2_k, {16, 4}},
    {"Q3_K", 256, 110, "int3", 256, half, {}, unpack_q3_k, {16, 6, 32}},
    {"Q4_K", 256, 144, "uint4", 256, half, half, unpack_q4_k<4>, {32, 6}},
    {"Q5_K", 256, 176, "uint5", 256, half, half, unpack_q4_k<5>, {32, 6}},
    {"Q6_K", 256, 210, "int6", 256, half, {}, unpack_q6_k, {16, 8, 128}},
    {"IQ4_NL", 32, 18, nonlinear, 32, half, {}, unpack_small<4, false, false>},
    {"IQ4_XS", 256, 136, nonlinear, 256, half, {}, unpack_iq4_xs, {32, 6, 32}},
    {"TQ1_0", 256, 54, "ternary", 256, half, {}, unpack_tq1_0},
    {"TQ2_0", 256, 66, "ternary", 256, half, {}, unpack_tq2_0},
    {"MXFP4", 32, 17, "mxfp4", 32, DType::e8m0, {}, unpack_mxfp4},
    {"NVFP4", 64, 36, "nvfp4", 16, DType::e4m3, {}, unpack_nvfp4},
}};

}  // namespace

const BlockType* block_type_named(std::string_view name) {
  for (const std::span<const BlockType> types : {std::span<const BlockType>(block_types), grid_types()}) {
    if (const auto found = std::ranges::find(types, name, &BlockType::name); found != types.end()) return &*found;
  }
  return nullptr;
}

Scheme scheme_of(const BlockType& type, const Shape& shape) {
  const PointGrid* grid = type.grid.empty() ? nullptr : grid_named(type.grid);
  Scheme scheme = make_scheme(format_named(grid != nullptr ? grid->format : type.format), shape, type.group_size);
  scheme.grid = grid;
  scheme.tables = {type.scales, std::nullopt, type.offsets};
  scheme.sub_scales = type.sub_scales;
  return scheme;
}

const BlockType* block_type_of(const Scheme& scheme) {
  const auto* found = std::ranges::find_if(block_types, [&](const BlockType& type) {
    return type.format == scheme.format.name && type.group_size == scheme.group_size &&
           type.sub_scales == scheme.sub_scales &&
           scheme.tables == decltype(scheme.tables){type.scales, std::nullopt, type.offsets};
  });
  return found != block_types.end() ? found : nullptr;
}

Parts parts_in(Slab& slab, const Scheme& scheme, const BlockType& type, std::int64_t block) {
  const std::int64_t groups = block * type.weights / type.group_size;
  return {&slab.codes[block * type.weights], &slab.tables[scale_table][groups * scheme.entry_size(scale_table)],
          slab.tables[offset_table].data() + groups * scheme.entry_size(offset_table),
          slab.sub_codes.data() + block * type.weights * scheme.sub_blocks() / scheme.columns, scheme.grid};
}

WeightSource source_of_blocks(const BlockType& type, const Shape& shape, const Array& blocks) {
  const Scheme scheme = scheme_of(type, shape);
  return {shape, scheme, [&type, scheme, blocks](std::int64_t first_row, std::int64_t rows) {
            Slab slab(scheme, rows);
            const std::int64_t in_row = scheme.columns / type.weights;
            const auto* first = static_cast<const std::uint8_t*>(blocks.view.data) + first_row * in_row * type.size;
            for (std::int64_t i = 0; i < rows * in_row; ++i)
              type.unpack(first + i * type.size, parts_in(slab, scheme, type, i));
            return slab;
          }};
}

}  // namespace bitlathe::checkpoints
