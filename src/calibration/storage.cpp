#include "calibration/storage.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/support/integers.hpp"
#include "base/types/dtype.hpp"
#include "base/types/small_floats.hpp"
#include "calibration/algebra.hpp"

namespace bitlathe::calibration {
namespace {

constexpr double finest_half = 0x1p-24;
constexpr double largest_half = 65504 / finest_half;
constexpr double finest_wide = 0x1p-60;  // far below any weight, and far from the ends of float32's range
constexpr double largest_wide = 0x1p100;
constexpr double finest_e4m3 = 0x1p-9;
constexpr Ruler only_one{23, 1, 1};

// By a format's bits, as factors of the scale that just reaches a group's extremes: the range that is searched, and how
// far a super-block's unit must let the scales go. Few levels gain by clipping.
struct Search {
  float least;
  float most;
  double headroom;
};
constexpr std::array<Search, 6> searches{{{0.2F, 0.7F, 0.55},
                                          {0.4F, 1.1F, 0.9},
                                          {0.55F, 1.2F, 1.08},
                                          {0.7F, 1.25F, 1.15},
                                          {0.82F, 1.2F, 1.15},
                                          {0.9F, 1.2F, 1.15}}};

const Search& search_for(const Format& format) { return searches.at(std::min(format.bits, 6) - 1); }

// A lopsided format is tried both ways up. The last candidate clips nothing, even if its scale is rounded to a power
// of two.
std::vector<std::array<float, 3>> candidates_for(const Format& format, bool has_shift, bool may_mirror) {
  const auto factor = [&](float share) { return std::lerp(search_for(format).least, search_for(format).most, share); };
  std::vector<std::array<float, 3>> candidates{{1, 1, 1}};
  constexpr std::array shares{0.1F, 0.22F, 0.34F, 0.46F, 0.58F, 0.7F, 0.82F};
  for (int i = 0; i < 7 * 7 && has_shift; ++i)
    candidates.push_back({factor(shares.at(i / 7)), factor(shares.at(i % 7)), 1});
  for (int i = 0; i < 16 && !has_shift; ++i) {
    const float of_scale = factor(static_cast<float>(i) / 15);
    candidates.push_back({1, 1, of_scale});
    if (may_mirror && format.lowest != -format.highest) candidates.push_back({1, 1, -of_scale});
  }
  candidates.push_back({1, 1, 1.5F});
  return candidates;
}

void store_scale(std::byte* entry, DType dtype, float value) {
  if (dtype == DType::e8m0) {
    *entry = static_cast<std::byte>(std::ilogb(value) + 127);
  } else if (dtype == DType::e4m3) {  // a float16 that is 256 times smaller has the same bits, and seven more
    *entry = static_cast<std::byte>(to_float16(value / 256) >> 7);
  } else {
    store_number(entry, dtype, value);
  }
}

}  // namespace

Storage::Storage(const Scheme& given)
    : scheme(given),
      codes(given.format.codes()),
      shift(given.tables[offset_table] ? Shift::offsets
            : given.tables[zero_table] ? Shift::zero_points
                                       : Shift::none),
      super_block(given.sub_scales ? given.group_size : given.columns),
      scales{7, -largest_wide, largest_wide},
      units(only_one),
      finest_unit(finest_wide) {
  const Format& format = scheme.format;
  std::iota(codes.begin(), codes.end(), 0);
  std::erase_if(codes, [&](Code code) {
    return !(format.decode(code) >= format.lowest && format.decode(code) <= format.highest);
  });
  std::ranges::stable_sort(codes, {}, std::bind_front(&Format::decode, &format));
  std::ranges::transform(codes, std::back_inserter(levels), std::bind_front(&Format::decode, &format));

  const std::optional<DType> dtype = scheme.tables[scale_table];
  if (const auto [size, bits, bias] = scheme.sub_scales; size > 0) {
    scales = {23, static_cast<double>(-bias), static_cast<double>((1 << bits) - 1 - bias)};
    std::tie(units, finest_unit) = std::pair(Ruler{10, 1, largest_half}, finest_half);
    unit_share = search_for(format).headroom / (scales.highest + 0.5) * (shift == Shift::none ? 1 : 0.92);
  } else if (dtype == DType::e4m3) {
    scales = {3, 0, 448 / finest_e4m3};
    units = {10, 1, largest_wide};
    unit_share = search_for(format).headroom / scales.highest;
  } else if (dtype == DType::e8m0) {
    scales = {0, 1, largest_wide};
  } else if (dtype == DType::float16) {
    std::tie(scales, finest_unit) = std::pair(Ruler{10, -largest_half, largest_half}, finest_half);
  }
  candidates = candidates_for(format, shift != Shift::none, scales.lowest < 0);
}

void Storage::fill_tables(Slab& slab, std::int64_t row, const RoundedRows& rounded, std::int64_t lane) const {
  const auto pair_at = [&](const std::vector<float>& table, std::int64_t line) {
    return std::pair(table[line * rounded.pitch + lane], table[table.size() / 2 + line * rounded.pitch + lane]);
  };
  const auto store = [&](Table table, std::int64_t group, float value) {
    if (const std::optional<DType> dtype = scheme.tables[table])
      store_scale(&slab.tables[table][(row * scheme.groups + group) * size_of(*dtype)], *dtype, value);
  };
  const float global_scale = scheme.has_global_scale ? pair_at(rounded.units, 0).first / float{finest_e4m3} : 1;
  if (scheme.has_global_scale) slab.global_scales[row] = global_scale;
  for (std::int64_t group = 0; group < scheme.groups; ++group) {
    const auto [scale, offset] = pair_at(scheme.sub_scales ? rounded.units : rounded.tables, group);
    store(scale_table, group, scale / global_scale);
    store(offset_table, group, scheme.sub_scales ? -offset : offset);
    store(zero_table, group, scale != 0 ? std::nearbyint(-offset / scale) : 0);
  }
  for (std::int64_t i = 0; i < scheme.sub_blocks(); ++i) {
    const auto [scale, offset] = pair_at(rounded.tables, i);
    const auto [scale_unit, offset_unit] = pair_at(rounded.units, i * scheme.sub_scales.size / super_block);
    slab.sub_codes[row * scheme.sub_blocks() + i] = (std::lround(scale / scale_unit) + scheme.sub_scales.bias) |
                                                    std::lround(-offset / offset_unit) << scheme.sub_scales.bits;
  }
}

Slab Storage::slab_of(const RoundedRows& rounded, std::int64_t first_row, std::int64_t count) const {
  Slab slab(scheme, count);
  for (std::int64_t row = 0; row < count; ++row) {
    const std::span places =
        std::span(rounded.places).subspan((first_row + row) * round_up(scheme.columns, panel), scheme.columns);
    std::ranges::transform(places, &slab.codes[row * scheme.columns], [&](std::uint8_t place) { return codes[place]; });
    fill_tables(slab, row, rounded, first_row + row);
  }
  return slab;
}

}  // namespace bitlathe::calibration
