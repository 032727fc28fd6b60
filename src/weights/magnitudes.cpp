#include "weights/magnitudes.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "weights/scheme_constants.hpp"

namespace bitlathe {
namespace {

// Then its scale does not matter. Block formats give such a group the smallest that there is.
bool is_all_zeros(const Scheme& scheme, const Slab& slab, std::int64_t row, std::int64_t group, float zero) {
  if (!scheme.g_idx.empty()) return false;
  const std::span codes =
      std::span(slab.codes).subspan(row * scheme.columns, scheme.columns).subspan(group * scheme.finest_group());
  return std::ranges::all_of(codes.first(std::min(scheme.finest_group(), std::ssize(codes))),
                             [&](Code code) { return scheme.format.decode(code) == zero; });
}

double smallest_magnitude(const Format& format) {
  if (format.kind == Format::Kind::wide) return format.wide_dtype() == DType::float16 ? 0x1p-24 : 0x1p-133;
  double smallest = 1;
  for (const float value : format.values)
    smallest = value != 0 ? std::min<double>(smallest, std::abs(value)) : smallest;
  return smallest;
}

}  // namespace

Magnitudes::Magnitudes(const Scheme& scheme, const Slab& slab) {
  const Format& format = scheme.format;
  const double reach = format.reach() + (format.kind == Format::Kind::integer ? 1 : 0);
  const bool is_early = has_early_global_scale(scheme);
  for (std::int64_t row = 0; row < slab.rows; ++row) {
    const RowTables tables(scheme, slab, row);
    for (std::int64_t group = 0; group < std::ssize(tables.scales); ++group) {
      const double scale = std::abs(double{tables.scales[group]} * (is_early ? tables.global_scale : 1));
      if (scale > 0 && scale < finest_scale && !is_all_zeros(scheme, slab, row, group, tables.zeros[group]))
        finest_scale = scale;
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
}

std::optional<double> Magnitudes::boost(const Format& format, DType dtype) const {
  const bool is_half = dtype == DType::float16;
  const double room = (is_half ? 0x1.ffcp15 : 0x1.fep127) / std::max(largest_value, largest_scale);
  const double factor = std::min(std::exp2(std::logb(room)), is_half ? 0x1p100 : 1.0);
  const double least_normal = is_half ? 0x1p-14 : 0x1p-110;
  // Small codes may end up subnormal only where a dense layer's would too.
  const double smallest = factor >= 1 ? std::min(format.reach(), 1.0F) : smallest_magnitude(format);
  return finest_scale * factor * smallest >= least_normal && factor >= 0x1p-100 ? std::optional(factor) : std::nullopt;
}

}  // namespace bitlathe
