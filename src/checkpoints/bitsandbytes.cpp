// At 4 bits the weight is flat: its even elements are in the high nibbles, and its blocks may run from row to row.
#include <numeric>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "bitlathe/weight.hpp"
#include "checkpoints/layer.hpp"

namespace bitlathe::checkpoints {
namespace {

std::vector<float> floats_of(const Layer& layer, std::string_view name, std::int64_t count) {
  const ArrayView& view = layer.shaped(name, DType::float32, {count}).view;
  std::vector<float> values(count);
  read_row(view, 0, values);
  return values;
}

std::vector<float> block_scales(const Layer& layer, const Settings& state, std::int64_t count) {
  if (!state["nested_blocksize"]) return floats_of(layer, "weight.absmax", count);
  const auto* codes = static_cast<const std::uint8_t*>(layer.shaped("weight.absmax", DType::uint8, {count}).view.data);
  const std::int64_t size = grid_extent(state["nested_blocksize"]);
  const std::vector<float> values = floats_of(layer, "weight.nested_quant_map", 256);
  const std::vector<float> factors = floats_of(layer, "weight.nested_absmax", ceil_div(count, size));
  const auto offset = static_cast<float>(state["nested_offset"].number());
  std::vector<float> scales(count);
  for (std::int64_t i = 0; i < count; ++i) scales[i] = values[codes[i]] * factors[i / size] + offset;
  return scales;
}

}  // namespace

WeightSource read_bitsandbytes_4bit(const Layer& layer) {
  constexpr std::string_view for_fp4 = "weight.quant_state.bitsandbytes__fp4";
  const Settings state = layer.json(layer.has(for_fp4) ? for_fp4 : "weight.quant_state.bitsandbytes__nf4");
  layer.audit.check_keys(state, "quant_type shape dtype blocksize nested_blocksize nested_offset nested_dtype");
  const Shape shape = state["shape"].integers();
  check_weight_shape(shape);
  const Array& packed = layer.tensor("weight");  // of any type
  const std::int64_t count = element_count(shape);
  if (bytes_of(packed.view) != ceil_div(count, 2))
    throw state["shape"].refusal(text("weight has {} bytes", bytes_of(packed.view)));

  const std::int64_t columns = shape.back();
  const std::int64_t block = grid_extent(state["blocksize"]);
  const std::int64_t group_size = std::gcd(columns, block);
  if (group_size < min_group_size)
    throw state["blocksize"].refusal(text("it and K = {} must have a common factor of at least 16", columns));
  const std::vector<float> values = floats_of(layer, "weight.quant_map", 16);
  const Format nf4 = format_named("nf4");
  const Scheme scheme = make_scheme(values == nf4.values ? nf4 : format_named(codebook(values)), shape, group_size);

  const std::vector<float> of_blocks = block_scales(layer, state, ceil_div(count, block));
  Shape groups = shape;
  groups.back() = scheme.groups;
  const Array scales = host_array(DType::float32, groups);
  for (std::int64_t i = 0; i < count / group_size; ++i)
    static_cast<float*>(scales.view.data)[i] = of_blocks[block == group_size ? i : i * group_size / block];
  return coded_source(shape, scheme, {{scales}}, [packed, columns](std::int64_t first_row, std::span<Code> codes) {
    const auto* bytes = static_cast<const std::uint8_t*>(packed.view.data);
    const std::int64_t first = first_row * columns;
    for (std::int64_t i = 0; i < std::ssize(codes); ++i)
      codes[i] = bytes[(first + i) >> 1] >> ((first + i) & 1 ? 0 : 4) & 15;
  });
}

WeightSource read_bitsandbytes_8bit(const Layer& layer) {
  const Array& codes = layer.tensor("weight", DType::int8, 2);
  const Shape& shape = codes.view.shape;
  if (layer.has("weight_format") && *static_cast<const std::uint8_t*>(layer.tensor("weight_format").view.data) != 0)
    throw value_error("weight_format says that the weight is in tiles, but only rows are supported");
  return coded_source(shape, make_scheme(format_named("int8"), shape, std::nullopt),
                      {{layer.shaped("SCB", layer.floats("SCB").view.dtype, {shape[0]})}, 1, scalar(1.0F / 127)},
                      rows_of_fields(codes, shape[1], shape[1], 8));
}

}  // namespace bitlathe::checkpoints
