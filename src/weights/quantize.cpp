#include <algorithm>
#include <cmath>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "base/types/rounding.hpp"
#include "runtime/arrays.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe {
namespace {

struct Misfit {
  std::int64_t row;
};

// A row that is not finite does not count. It is refused later, with the position.
float largest_of(const ArrayView& a) {
  std::vector<float> of_rows(element_count(a.shape) / a.shape.back());
  cpu::parallel_for(std::ssize(of_rows), [&](std::int64_t row) {
    std::vector<float> values(a.shape.back());
    read_row(a, row, values);
    if (const float largest = largest_magnitude(values); std::isfinite(largest)) of_rows[row] = largest;
  });
  return largest_magnitude(of_rows);
}

Slab rounded(const Scheme& scheme, const Rounder& rounder, const ArrayView& a, std::int64_t first_row,
             std::int64_t rows) {
  Slab slab(scheme, rows);
  std::vector<float> values(scheme.columns);
  for (std::int64_t row = 0; row < rows; ++row) {
    read_row(a, first_row + row, values);
    if (!std::isfinite(largest_magnitude(values))) {
      const auto bad = std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
      throw value_error("a{} is {} as a float32, but weights must be finite",
                        bracketed(index_of(a.shape, first_row + row, bad - values.begin())), *bad);
    }
    if (!rounder.round_row(values, slab, row)) throw Misfit{first_row + row};
  }
  return slab;
}

}  // namespace

Weight quantize(const ArrayView& given, std::string_view format, std::optional<std::int64_t> group_size, Stream stream,
                bool search) {
  const ArrayView a = checked("a", given);
  Scheme scheme = make_scheme(format_named(format), a.shape, group_size);
  if (!is_float(a.dtype))
    throw type_error("a is {} but must hold floats; for codes, use Weight.from_codes", name_of(a.dtype));
  const Array host = on_host(a, stream);
  const bool two_levels = scheme.format.blocks && scheme.format.blocks->scales == DType::e4m3;
  const float largest = two_levels ? largest_of(host.view) : 0;
  if (scheme.format.kind == Format::Kind::wide) scheme = make_scheme(scheme.format, a.shape, std::nullopt);
  std::int64_t misfit = 0;
  // The finer type, unless a step is beyond its range. A bfloat16 model's kernels are faster with scales of its own
  // type.
  const std::array choices{DType::float16, DType::bfloat16};
  for (const DType scale_dtype : std::span(choices).subspan(a.dtype == DType::bfloat16 ? 1 : 0)) {
    const Rounder rounder(scheme, scale_dtype, largest, search);
    try {
      return packed_on(device_named(a.device), {a.shape, scheme, [&](std::int64_t first_row, std::int64_t rows) {
                                                  return rounded(scheme, rounder, host.view, first_row, rows);
                                                }});
    } catch (const Misfit& failure) {
      misfit = failure.row;
    }
  }
  throw value_error("the row of a{} holds values so large that rounding them would overflow {}",
                    bracketed(index_of(a.shape, misfit, 0)),
                    scheme.format.kind == Format::Kind::wide ? scheme.format.name : "float32");
}

}  // namespace bitlathe
