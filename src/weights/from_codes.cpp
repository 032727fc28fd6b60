#include <cstring>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/coded_source.hpp"
#include "base/types/dtype.hpp"
#include "runtime/arrays.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe {
namespace {

std::optional<Array> numbers_on_host(std::string_view name, const std::optional<ArrayView>& given, Stream stream) {
  if (!given) return std::nullopt;
  if (given->dtype == DType::boolean) throw type_error("{} is bool but must hold numbers", name);
  return on_host(checked(name, *given), stream);
}

void read_codes(const ArrayView& view, std::int64_t first_row, std::span<Code> codes) {
  const std::int64_t columns = view.shape.back();
  const std::int64_t stride = view.strides.back();
  for (std::int64_t row = 0; row * columns < std::ssize(codes); ++row) {
    const std::byte* given = row_address(view, first_row + row);
    Code* row_codes = &codes[row * columns];
    if (size_of(view.dtype) == 2) {
      for (std::int64_t column = 0; column < columns; ++column)
        std::memcpy(row_codes + column, given + 2 * column * stride, 2);
    } else {
      for (std::int64_t column = 0; column < columns; ++column)
        row_codes[column] = static_cast<Code>(given[column * stride]);
    }
  }
}

}  // namespace

Weight Weight::from_codes(const ArrayView& given, std::string_view format, const CodeOptions& options) {
  const ArrayView codes = checked("codes", given);
  const Scheme scheme = make_scheme(format_named(format), codes.shape, options.group_size);
  const bool wide = scheme.format.kind == Format::Kind::wide;
  if (wide ? codes.dtype != DType::uint16 && codes.dtype != scheme.format.wide_dtype() : codes.dtype != DType::uint8) {
    throw type_error("codes is {} but must be {}, with one bit pattern an element", name_of(codes.dtype),
                     wide ? "uint16" : "uint8");
  }
  const Stream stream = options.stream;
  const Array host = on_host(codes, stream);
  const CodeTables tables{
      {numbers_on_host("scales", options.scales, stream), numbers_on_host("zeros", options.zeros, stream),
       numbers_on_host("offsets", options.offsets, stream)},
      options.block_rows,
      numbers_on_host("global_scale", options.global_scale, stream),
      numbers_on_host("g_idx", options.g_idx, stream)};
  const auto read = [&](std::int64_t first_row, std::span<Code> target) { read_codes(host.view, first_row, target); };
  return packed_on(device_named(codes.device), coded_source(codes.shape, scheme, tables, read));
}

}  // namespace bitlathe
