#include "base/types/rounding.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "base/types/dtype.hpp"
#include "base/types/small_floats.hpp"

namespace bitlathe {
namespace {

using Kind = Format::Kind;

constexpr float largest_e4m3 = 448;

struct Extremes {
  double low;   // at most 0
  double high;  // at least 0
};

// Compares bit patterns, because compilers vectorize integer reductions and not float ones. As signed integers
// positive floats keep their order; as unsigned ones, negative floats grow with their magnitude.
Extremes extremes_of(std::span<const float> values) {
  std::int32_t high = 0;
  std::uint32_t low = 0x80000000U;
  for (const float value : values) {
    high = std::max(high, std::bit_cast<std::int32_t>(value));
    low = std::max(low, std::bit_cast<std::uint32_t>(value));
  }
  return {std::bit_cast<float>(low), std::bit_cast<float>(high)};
}

// The smallest step at which the format reaches both extremes, on the sides where it has values. Two's complement has
// one more negative value than positive ones, and a negative step gives it to the positive side.
double finest_step(const Format& format, Extremes range) {
  const auto reach = [](double extreme, double value) { return value != 0 ? std::abs(extreme / value) : 0; };
  const double upright = std::max(reach(range.high, format.highest), reach(range.low, format.lowest));
  const double mirrored = std::max(reach(range.high, format.lowest), reach(range.low, format.highest));
  return format.kind == Kind::integer && mirrored < upright ? -mirrored : upright;
}

// The mean of `measure` over the values that are `wanted`, or `otherwise` if none is.
template <typename Wanted, typename Measure>
double mean_of(std::span<const float> values, const Wanted& wanted, const Measure& measure, double otherwise) {
  double sum = 0;
  double count = 0;
  for (const double value : values) {
    sum += wanted(value) ? measure(value) : 0;
    count += wanted(value) ? 1 : 0;
  }
  return count > 0 ? sum / count : otherwise;
}

constexpr std::size_t batch = 16;

// How many borders lie below each value. Neither way branches on the values, and the first vectorizes.
std::array<int, batch> count_below(std::span<const float> borders, const std::array<float, batch>& values) {
  std::array<int, batch> counts{};
  if (borders.size() < 32) {
    for (const float border : borders) {
      for (std::size_t i = 0; i < batch; ++i) counts[i] += border < values[i] ? 1 : 0;
    }
    return counts;
  }
  for (int step = static_cast<int>(borders.size() + 1) / 2; step > 0; step /= 2) {
    for (std::size_t i = 0; i < batch; ++i)
      counts[i] += step * static_cast<int>(borders[counts[i] + step - 1] < values[i]);
  }
  return counts;
}

bool is_unsigned(const Format& format) { return format.kind == Kind::integer && format.lowest == 0; }

}  // namespace

float largest_magnitude(std::span<const float> values) {
  std::int32_t largest = 0;
  for (const float value : values) largest = std::max(largest, magnitude_of(value));
  return std::bit_cast<float>(largest);
}

void add_tables(Scheme& scheme, DType scale_dtype) {
  const Format& format = scheme.format;
  if (format.kind == Kind::wide) return;
  scheme.tables[scale_table] = format.blocks ? format.blocks->scales : scale_dtype;
  if (is_unsigned(format) && format.bits == 1) scheme.tables[offset_table] = scale_dtype;
  if (is_unsigned(format) && format.bits > 1) scheme.tables[zero_table] = DType::uint8;
  scheme.has_global_scale = scheme.tables[scale_table] == DType::e4m3;
}

Rounder::Rounder(Scheme& scheme, DType scale_dtype, float largest, bool searches)
    : scheme_(&scheme),
      scale_dtype_(scheme.format.blocks ? scheme.format.blocks->scales : scale_dtype),
      searches_(searches) {
  const Format& format = scheme.format;
  add_tables(scheme, scale_dtype);
  if (format.kind == Kind::wide) return;
  if (scheme.has_global_scale)
    global_scale_ = std::max(largest / (format.highest * largest_e4m3), std::numeric_limits<float>::min());

  if (format.kind == Kind::integer || format.kind == Kind::floating) return;
  ascending_.resize(format.codes());
  std::iota(ascending_.begin(), ascending_.end(), 0);
  std::ranges::stable_sort(ascending_, {}, [&](Code code) { return format.values[code]; });
  constexpr float infinity = std::numeric_limits<float>::infinity();
  for (std::size_t i = 1; i < ascending_.size(); ++i) {
    const float middle = std::midpoint(format.values[ascending_[i - 1]], format.values[ascending_[i]]);
    borders_.push_back(ascending_[i - 1] % 2 != 0 ? std::nextafter(middle, -infinity)
                                                  : middle);  // ties go to even codes
  }
  borders_.resize(std::bit_ceil(borders_.size() + 1) - 1, infinity);
}

Rounder::Grid Rounder::ideal_grid(std::span<const float> values) const {
  const Format& format = scheme_->format;
  const auto all = [](double) { return true; };
  const auto magnitude = [](double value) { return std::abs(value); };
  // With two or three levels, reaching the extremes would lose nearly everything else. Means take their place.
  if (format.kind == Kind::sign) return {mean_of(values, all, magnitude, 0)};
  if (format.kind == Kind::integer && format.highest == -format.lowest) {
    const double threshold = 0.75 * mean_of(values, all, magnitude, 0);
    return {mean_of(values, [&](double value) { return std::abs(value) > threshold; }, magnitude, 0)};
  }
  if (scheme_->tables[offset_table]) {
    const double middle = mean_of(values, all, std::identity(), 0);
    const double low = mean_of(values, [&](double value) { return value <= middle; }, std::identity(), middle);
    return {mean_of(values, [&](double value) { return value > middle; }, std::identity(), low) - low, 0, low};
  }
  const Extremes range = extremes_of(values);
  if (is_unsigned(format)) return {(range.high - range.low) / format.highest, -range.low};
  if (scale_dtype_ != DType::e8m0) return {finest_step(format, range)};
  return {std::exp2(std::logb(std::max(range.high, -range.low)) -
                    std::logb(format.highest))};  // OCP's rule, which may clip
}

// Finer grids clip the extremes but serve the rest better. The best of those is then fitted to its own codes.
Rounder::Grid Rounder::best_grid(std::span<const float> values, Grid ideal, Code* codes) const {
  const Format& format = scheme_->format;
  if (ideal.step == 0 || scheme_->tables[offset_table]) return ideal;
  Grid best = ideal;
  double least = std::numeric_limits<double>::infinity();
  double fitted = ideal.step;
  const auto attempt = [&](double step, double zero) {
    std::array<std::byte, 2> entry{};
    const Grid grid{store_step(entry.data(), step), zero};
    const bool is_coarse = scale_dtype_ == DType::float16 && std::abs(grid.step) < 0x1p-17;
    if (is_coarse || !(std::abs(grid.step) * format.reach() <= std::numeric_limits<float>::max())) return;
    round_group(values, grid, codes);
    double error = 0;
    double product = 0;
    double norm = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double level = format.values[codes[i]] - zero;
      error += (level * grid.step - values[i]) * (level * grid.step - values[i]);
      product += level * values[i];
      norm += level * level;
    }
    if (error >= least) return;
    least = error;
    best = {step, zero * grid.step};
    if (norm > 0) fitted = product / norm;
  };
  std::array<std::byte, 2> entry{};
  attempt(ideal.step, std::nearbyint(ideal.zero / store_step(entry.data(), ideal.step)));
  if (std::isinf(least)) return ideal;
  if (scale_dtype_ == DType::e8m0) {
    attempt(2 * ideal.step, 0);
    return best;
  }
  const double zero = ideal.zero / ideal.step;
  const double levels = std::min(format.codes() / 2, format.kind == Kind::floating ? 8 : 128);  // on one side
  for (int fifths = -2; fifths <= 10; ++fifths) {  // of a level, that the extreme lies beyond the last
    const double step = ideal.step * levels / (levels + fifths / 5.0);
    attempt(step, std::floor(zero));
    if (zero != std::floor(zero) && zero < format.highest) attempt(step, std::ceil(zero));
  }
  for (int turn = 0; turn < 2; ++turn) attempt(fitted, std::nearbyint(best.zero / store_step(entry.data(), best.step)));
  return best;
}

// Stores a scale near `step`, and returns the step that it gives. A 16-bit one is never smaller, so nothing is clipped.
float Rounder::store_step(std::byte* entry, double step) const {
  std::uint16_t bits = 0;
  if (scale_dtype_ == DType::e8m0) {
    bits = static_cast<std::uint16_t>(std::clamp(std::logb(step) + 127, 0.0, 254.0));
  } else if (scale_dtype_ == DType::e4m3) {  // a float16 that is 256 times smaller has the same bits, and seven more
    const auto half = to_float16(static_cast<float>(std::min<double>(step / global_scale_, largest_e4m3) / 256));
    bits = std::max((half + 0x3F + (half >> 7 & 1)) >> 7, step > 0 ? 1 : 0);
  } else {
    store_number(&bits, scale_dtype_, step);
    if (std::abs(load_number(&bits, scale_dtype_)) < std::abs(step)) ++bits;
  }
  std::memcpy(entry, &bits, size_of(scale_dtype_));
  return static_cast<float>(load_number(&bits, scale_dtype_)) * global_scale_;
}

void Rounder::round_group(std::span<const float> values, Grid grid, Code* codes) const {
  const Format& format = scheme_->format;
  const float divisor = grid.step == 0 ? std::numeric_limits<float>::infinity() : static_cast<float>(grid.step);
  if (format.kind == Kind::floating) {
    const int mantissa_bits = format.bits - 1 - format.exponent_bits;
    const int sign = 1 << (format.bits - 1);
    const float least = format.values[1 << mantissa_bits];
    const std::int32_t highest = magnitude_of(format.highest);
    for (const float value : values) {
      const float scaled = value / divisor;
      const std::int32_t level = narrow_magnitude(std::min(magnitude_of(scaled), highest), mantissa_bits, least);
      *codes++ = static_cast<Code>(level | (std::bit_cast<std::int32_t>(scaled) >> 31 & -level >> 31 & sign));
    }
    return;
  }
  if (format.kind != Kind::integer) {
    for (std::size_t first = 0; first < values.size(); first += batch) {
      const std::span chunk = values.subspan(first, std::min(batch, values.size() - first));
      std::array<float, batch> scaled{};
      std::ranges::transform(chunk, scaled.begin(), [&](float value) { return value / divisor; });
      const std::array<int, batch> places = count_below(borders_, scaled);
      for (std::size_t i = 0; i < chunk.size(); ++i) *codes++ = ascending_[places[i]];
    }
    return;
  }
  constexpr float shifter = 0x1.8p23F;  // adding it leaves the nearest whole number in the low bits
  const int shift = static_cast<int>(grid.zero) + format.bias - std::bit_cast<std::int32_t>(shifter);
  const int top = static_cast<int>(format.highest) + format.bias;
  const int flip = format.flip;
  const auto offset = static_cast<float>(grid.offset);
  for (const float value : values) {
    const int level = std::bit_cast<std::int32_t>((value - offset) / divisor + shifter) + shift;
    *codes++ = static_cast<Code>(std::min(std::max(level, 0), top) ^ flip);
  }
}

bool Rounder::round_row(std::span<const float> values, Slab& slab, std::int64_t row) const {
  const Scheme& scheme = *scheme_;
  const Format& format = scheme.format;
  Code* codes = &slab.codes[row * scheme.columns];
  if (format.kind == Kind::wide) {
    const bool is_half = format.wide_dtype() == DType::float16;
    if (is_half) {
      std::ranges::transform(values, codes, [](float value) { return to_float16(value); });
    } else {
      std::ranges::transform(values, codes, [](float value) { return to_bfloat16(value); });
    }
    const float largest = largest_magnitude(values);
    return std::isfinite(format.decode(is_half ? to_float16(largest) : to_bfloat16(largest)));
  }
  if (scheme.has_global_scale) slab.global_scales[row] = global_scale_;
  const auto is_kept = [&](double kept, double wanted) {
    return scale_dtype_ != DType::float16 || std::abs(kept - wanted) <= std::abs(wanted) / 128;
  };
  for (std::int64_t group = 0; group < scheme.groups; ++group) {
    const std::int64_t first = group * scheme.group_size;
    const auto members = values.subspan(first, std::min(scheme.group_size, scheme.columns - first));
    const std::int64_t entry = row * scheme.groups + group;
    const Grid ideal = searches_ ? best_grid(members, ideal_grid(members), codes + first) : ideal_grid(members);
    Grid grid{store_step(&slab.tables[scale_table][entry * size_of(scale_dtype_)], ideal.step)};
    if (scheme.tables[zero_table]) {
      grid.zero = grid.step == 0 ? 0 : std::nearbyint(ideal.zero / grid.step);
      slab.tables[zero_table][entry] = static_cast<std::byte>(grid.zero);
    }
    if (scheme.tables[offset_table]) {
      std::byte* offset = &slab.tables[offset_table][entry * size_of(scale_dtype_)];
      store_number(offset, scale_dtype_, ideal.offset);
      grid.offset = load_number(offset, scale_dtype_);
    }
    const double reach =
        std::abs(grid.step) * std::max(format.highest - grid.zero, grid.zero - format.lowest) + std::abs(grid.offset);
    const bool offset_is_kept =
        is_kept(grid.offset + ideal.step, ideal.offset + ideal.step) || is_kept(grid.offset, ideal.offset);
    if (!is_kept(grid.step, ideal.step) || !offset_is_kept || !(reach <= std::numeric_limits<float>::max()))
      return false;
    round_group(members, grid, codes + first);
  }
  return true;
}

}  // namespace bitlathe
