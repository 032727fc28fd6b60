#include <algorithm>
#include <cmath>

#include "ops/arrays.hpp"
#include "ops/packed_weight.hpp"
#include "support/error.hpp"
#include "types/array_view.hpp"
#include "types/dtype.hpp"
#include "types/rounding.hpp"

namespace bitlathe {
namespace {

struct Misfit {
  std::int64_t row;
};

float largest_magnitude(const ArrayView& a) {
  std::vector<float> values(a.shape.back());
  float largest = 0;
  for (std::int64_t row = 0; row < element_count(a.shape) / a.shape.back(); ++row) {
    read_row(a, row, values);
    for (const float value : values) largest = std::max(largest, std::abs(value));
  }
  return std::min(largest, std::numeric_limits<float>::max());  // an infinity is refused later, with its position
}

Slab rounded(const Scheme& scheme, const Rounder& rounder, const ArrayView& a, std::int64_t first_row,
             std::int64_t rows) {
  Slab slab(scheme, rows);
  std::vector<float> values(scheme.columns);
  for (std::int64_t row = 0; row < rows; ++row) {
    read_row(a, first_row + row, values);
    const auto bad = std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
    if (bad != values.end()) {
      throw value_error("a{} is {} as a float32, but weights must be finite",
                        bracketed(index_of(a.shape, first_row + row, bad - values.begin())), *bad);
    }
    if (!rounder.round_row(values, slab, row)) throw Misfit{first_row + row};
  }
  return slab;
}

}  // namespace

Weight quantize(const ArrayView& given, std::string_view format, std::optional<std::int64_t> group_size,
                Stream stream) {
  const ArrayView a = checked("a", given);
  Scheme scheme = make_scheme(format_named(format), a.shape, group_size);
  if (!is_float(a.dtype))
    throw type_error("a is {} but must hold floats; for codes, use Weight.from_codes", name_of(a.dtype));
  const Array host = on_host(a, stream);
  const bool two_levels = scheme.format.blocks && scheme.format.blocks->scales == DType::e4m3;
  const float largest = two_levels ? largest_magnitude(host.view) : 0;
  if (scheme.format.kind == Format::Kind::wide) scheme = make_scheme(scheme.format, a.shape, std::nullopt);
  std::int64_t misfit = 0;
  // The finer type, unless a step is beyond its range. A bfloat16 model's kernels are faster with scales of its own
  // type.
  const std::array choices{DType::float16, DType::bfloat16};
  for (const DType scale_dtype : std::span(choices).subspan(a.dtype == DType::bfloat16 ? 1 : 0)) {
    const Rounder rounder(scheme, scale_dtype, largest);
    try {
      return Weight(
          PackedWeight::build(a.shape, scheme, device_named(a.device), [&](std::int64_t first_row, std::int64_t rows) {
            return rounded(scheme, rounder, host.view, first_row, rows);
          }));
    } catch (const Misfit& failure) {
      misfit = failure.row;
    }
  }
  throw value_error("the row of a{} holds values so large that rounding them would overflow {}",
                    bracketed(index_of(a.shape, misfit, 0)),
                    scheme.format.kind == Format::Kind::wide ? scheme.format.name : "float32");
}

}  // namespace bitlathe
