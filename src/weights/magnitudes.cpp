#include "weights/magnitudes.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "weights/scheme_constants.hpp"

namespace bitlathe {
namespace {

// The columns of each of a row's finest groups.
class Groups {
 public:
  explicit Groups(const Scheme& scheme)
      : columns_(scheme.columns), starts_(std::max(scheme.groups, scheme.sub_blocks()) + 1) {
    std::iota(columns_.begin(), columns_.end(), 0);
    if (!scheme.g_idx.empty())
      std::ranges::stable_sort(columns_, {}, [&](std::int32_t column) { return scheme.g_idx[column]; });
    const auto group_of = [&](std::int32_t column) {
      return scheme.g_idx.empty() ? column / scheme.finest_group() : scheme.g_idx[column];
    };
    for (std::int64_t group = 0; group < std::ssize(starts_); ++group)
      starts_[group] = std::ranges::lower_bound(columns_, group, {}, group_of) - columns_.begin();
  }

  std::span<const std::int32_t> operator[](std::size_t group) const {
    return std::span(columns_).subspan(starts_[group], starts_[group + 1] - starts_[group]);
  }

 private:
  std::vector<std::int32_t> columns_;
  std::vector<std::int64_t> starts_;
};

// The step at which a row fits int8, unless scaling it in float16 would then move a weight by over a quarter of that.
// Only groups whose tables allow a new largest weight are read: a group of zeros may have any scale.
std::optional<float> int8_scale(const Scheme& scheme, const Groups& groups, const RowTables& tables,
                                std::span<const Code> codes, std::ranges::minmax_result<float> range) {
  const float factor = has_early_global_scale(scheme) ? tables.global_scale : 1;
  const auto magnitude = [&](std::size_t group, float decoded) {
    return std::abs((decoded - tables.zeros[group]) * tables.scales[group] * factor + tables.offsets[group]);
  };
  float largest = 0;
  float largest_offset = 0;
  for (std::size_t group = 0; group < tables.scales.size(); ++group) {
    largest_offset = std::max(largest_offset, std::abs(tables.offsets[group]));
    const float most = std::max(magnitude(group, range.min), magnitude(group, range.max));
    for (auto column = groups[group].begin(); most > largest && column != groups[group].end(); ++column)
      largest = std::max(largest, magnitude(group, scheme.format.values[codes[*column]]));
  }
  // The offset, and the product that it cancels, each have a relative error of 2^-11.
  if (largest_offset > 1.5F * largest || (largest > 0 && largest < 0x1p-100F) || !std::isfinite(largest))
    return std::nullopt;
  const bool in_powers_of_two = scheme.tables[scale_table] == DType::e8m0 && !scheme.has_global_scale;
  return in_powers_of_two ? std::exp2(std::ceil(std::log2(largest / 127))) : largest / 127;
}

double smallest_magnitude(const Format& format) {
  if (format.kind == Format::Kind::wide) return format.wide_dtype() == DType::float16 ? 0x1p-24 : 0x1p-133;
  double smallest = 1;
  for (const float value : format.values)
    smallest = value != 0 ? std::min<double>(smallest, std::abs(value)) : smallest;
  return smallest;
}

}  // namespace

Magnitudes::Magnitudes(const Scheme& scheme, const Slab& slab, std::span<float> int8_scales) {
  const Format& format = scheme.format;
  const Groups groups(scheme);
  const auto range = int8_scales.empty() ? std::ranges::minmax_result<float>{} : std::ranges::minmax(format.values);
  const double reach = format.reach() + (format.kind == Format::Kind::integer ? 1 : 0);
  const bool is_early = has_early_global_scale(scheme);
  for (std::int64_t row = 0; row < slab.rows; ++row) {
    const RowTables tables(scheme, slab, row);
    const std::span codes = std::span(slab.codes).subspan(row * scheme.columns, scheme.columns);
    if (!int8_scales.empty()) {
      const std::optional<float> step = int8_scale(scheme, groups, tables, codes, range);
      int8_scales[row] = step.value_or(0);
      fits_int8 &= step.has_value();
    }
    for (std::int64_t group = 0; group < std::ssize(tables.scales); ++group) {
      const double scale = std::abs(double{tables.scales[group]} * (is_early ? tables.global_scale : 1));
      // Block formats give a group of zeros the smallest scale that there is.
      const auto is_zero = [&](std::int32_t column) { return format.decode(codes[column]) == tables.zeros[group]; };
      if (scale > 0 && scale < finest_scale && !std::ranges::all_of(groups[group], is_zero)) finest_scale = scale;
      largest_scale = std::max(largest_scale, scale);
      largest_value =
          std::max(largest_value, (reach + std::abs(tables.zeros[group])) * scale + std::abs(tables.offsets[group]));
    }
  }
  const auto is_finite = [](float value) { return std::isfinite(value); };
  if (!std::ranges::all_of(format.values, is_finite))
    finite = std::ranges::all_of(slab.codes, is_finite, [&](Code code) { return format.values[code]; });
}

void Magnitudes::include(const Magnitudes& other) {
  finest_scale = std::min(finest_scale, other.finest_scale);
  largest_scale = std::max(largest_scale, other.largest_scale);
  largest_value = std::max(largest_value, other.largest_value);
  finite &= other.finite;
  fits_int8 &= other.fits_int8;
}

bool can_be_requantized(const Scheme& scheme, const Packing& packing) {
  const Format& format = scheme.format;
  if (packing.columns() > 2 * longest_int32_sum) return false;
  if (format.kind == Format::Kind::integer) return true;
  return format.bits <= 4 && !is_shifted(scheme) && format.reach() <= 0x1p8F && smallest_magnitude(format) >= 0x1p-8;
}

std::optional<double> Magnitudes::boost(const Format& format, DType dtype) const {
  const bool is_half = dtype == DType::float16;
  const double room = (is_half ? 0x1.ffcp15 : 0x1.fep127) / std::max(largest_value, largest_scale);
  const double factor = std::min(std::exp2(std::logb(room)), is_half ? 0x1p100 : 1.0);
  const double least_normal = is_half ? 0x1p-14 : 0x1p-110;
  // Small codes may end up subnormal only where a dense layer's would too.
  const double smallest = factor >= 1 ? std::min(format.reach(), 1.0F) : smallest_magnitude(format);
  if (largest_value > 0 && largest_value * factor < least_normal) return std::nullopt;  // with offsets alone
  return finest_scale * factor * smallest >= least_normal && factor >= 0x1p-100 ? std::optional(factor) : std::nullopt;
}

}  // namespace bitlathe
