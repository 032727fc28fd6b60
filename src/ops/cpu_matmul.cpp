#include <algorithm>

#include "ops/arrays.hpp"
#include "ops/matmul.hpp"
#include "ops/requests.hpp"
#include "types/array_view.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t max_streams = 4;
constexpr std::int64_t longest_span = 4;  // tiles

enum class Stage : std::uint8_t { prepare, multiply, narrow };

std::uint64_t variant(Stage stage, DType dtype, std::int64_t detail) {
  return static_cast<std::uint64_t>(stage) | static_cast<std::uint64_t>(dtype) << 8 |
         static_cast<std::uint64_t>(detail) << 16;
}

// x in the packed order, as float32 or as int8 levels, with a summary of each step.
struct Prepared {
  Array x;
  Array summaries;
};

Prepared prepare(const MatmulCall& call, std::int64_t step) {
  const PackedWeight& weight = *call.weight;
  const DType given = call.xs[0].dtype;
  const bool integers =
      weight.scheme.format.kind == Format::Kind::integer;  // the other formats gain nothing from a rounded x
  const DType dtype = integers && call.options->activations ? DType::int8 : DType::float32;
  const std::int64_t columns = weight.columns.shape[0];
  Prepared prepared{new_array(*weight.device, dtype, {call.tokens, columns}),
                    new_array(*weight.device, DType::float32, {call.tokens, columns / step, 3})};
  const Executable& kernel = weight.executable(variant(Stage::prepare, dtype, static_cast<int>(given)),
                                               [&] { return cpu_prepare_request(given, dtype, step); });
  std::int64_t first = 0;
  for (const ArrayView& x : call.xs) {
    kernel.run({x, weight.columns, slice(prepared.x.view, first, x.shape[0]),
                slice(prepared.summaries.view, first, x.shape[0]), std::int64_t{weight.packing.reordered ? 1 : 0}},
               nullptr);
    first += x.shape[0];
  }
  return prepared;
}

void multiply(const PackedWeight& weight, const Prepared& prepared, std::int64_t first, const ArrayView& bias,
              const ArrayView& y, std::int64_t step) {
  const Packing& packing = weight.packing;
  if (const Format& format = weight.scheme.format; format.kind != Format::Kind::integer) {
    weight.executable(variant(Stage::multiply, DType::float32, 0), [&] { return cpu_lookup_request(format.bits); })
        .run({slice(prepared.x.view, first, y.shape[0]), weight.words, weight.records, weight.tables,
              weight.global_scales, weight.values, weight.columns, bias, y, packing.record_size, packing.span,
              std::int64_t{format.wide_dtype() == DType::bfloat16 ? 1 : 0}},
             nullptr);
    return;
  }
  const std::int64_t record_tiles = std::max<std::int64_t>(packing.span / packing.tile_columns, 1);
  std::int64_t span = longest_span;
  while (record_tiles % span != 0) --span;
  const std::int64_t streams =
      std::clamp<std::int64_t>(weight.words.shape[0] / 2 / weight.device->facts.processors, 1, max_streams);
  const std::int64_t tokens = y.shape[0] == 1 ? 1 : cpu_block_tokens;
  const DType dtype = prepared.x.view.dtype;
  weight
      .executable(variant(Stage::multiply, dtype, tokens),
                  [&] { return cpu_matmul_request(weight.scheme.format.bits, dtype, step, tokens); })
      .run({slice(prepared.x.view, first, y.shape[0]), slice(prepared.summaries.view, first, y.shape[0]), weight.words,
            weight.records, weight.tables, weight.global_scales, bias, y, std::int64_t{weight.scheme.format.bias},
            packing.record_size, span, record_tiles / span, streams},
           nullptr);
}

}  // namespace

void matmul_on_cpu(const MatmulCall& call) {
  const PackedWeight& weight = *call.weight;
  const std::int64_t step = std::min(weight.packing.span, weight.packing.tile_columns);
  const Prepared prepared = prepare(call, step);
  std::vector<float> bias_values(call.bias ? weight.rows() : 0);
  if (call.bias) read_row(*call.bias, 0, bias_values);
  const ArrayView bias = view_on(*weight.device, bias_values.data(), DType::float32, {std::ssize(bias_values)});
  std::int64_t first = 0;
  for (const ArrayView& y : call.ys) {
    const bool narrow = y.dtype != DType::float32;
    const Array sums = narrow ? new_array(*weight.device, DType::float32, y.shape) : Array{y, nullptr};
    multiply(weight, prepared, first, bias, sums.view, step);
    if (narrow)
      weight.executable(variant(Stage::narrow, y.dtype, 0), [&] { return cpu_narrow_request(y.dtype); })
          .run({sums.view, y}, nullptr);
    first += y.shape[0];
  }
}

}  // namespace bitlathe
