#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "ops/matmul/matmul.hpp"
#include "ops/matmul/requests.hpp"
#include "runtime/arrays.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t scales_per_step = 3;

// x as kernels/matmul/cpu/activations.py leaves it.
struct Prepared {
  Prepared(Device& device, const CpuForm& form, std::int64_t tokens, std::int64_t group_size, std::int64_t columns,
           bool has_scales)
      : x(new_array(device, form.x, {ceil_div(tokens, group_size), group_size * columns})),
        x_scales(new_array(device, DType::float32,
                           {x.view.shape[0], has_scales ? x.view.shape[1] / form.step * scales_per_step : 0})) {
    if (tokens % group_size == 0) return;
    for (const ArrayView& view : {x.view, x_scales.view})  // the last group has room for tokens that are not there
      std::memset(slice(view, view.shape[0] - 1, 1).data, 0, view.shape[1] * size_of(view.dtype));
  }

  Array x;
  Array x_scales;
};

// Tiles of bytes must leave their registers at each step to be scaled, so they gain little over VNNI, and late.
CpuForm form_of(const MatmulCall& call) {
  const PackedWeight& weight = *call.weight;
  const Target& target = weight.device->facts.target;
  if (call.options->activations && weight.levels) {
    const std::int64_t step = std::min<std::int64_t>(weight.packing.span, 32);
    if (target.has("amx") && step == byte_tiles.step && call.tokens >= 128) return byte_tiles;
    return {DType::int8, step, digits_of(target, weight.levels->level_bits)};
  }
  const bool may_round_weights = call.xs[0].dtype == DType::bfloat16 && call.ys[0].dtype == DType::bfloat16 &&
                                 !call.options->batch_invariant && weight.magnitudes.finite;
  const bool in_tiles = target.has("amx") && call.tokens > 16 && may_round_weights;
  return in_tiles && weight.magnitudes.boost(weight.scheme.format, DType::bfloat16) == 1.0 ? bfloat16_tiles : CpuForm{};
}

void multiply(const MatmulCall& call, const ArrayView& y) {
  const PackedWeight& weight = *call.weight;
  const Scheme& scheme = weight.scheme;
  Device& device = *weight.device;
  const CpuForm form = form_of(call);
  const bool rounds = form.x == DType::int8;
  CpuDecoding decoding = rounds ? *weight.levels : decoding_to_floats(scheme.format, weight.magnitudes.finite);
  const bool in_panels = call.tokens > 2 || call.options->batch_invariant || decoding.decoder == CpuDecoder::listed;
  const bool shifted =
      is_shifted(scheme) || (rounds && (scheme.tables[zero_table] || decoding.bias != decoding.centre));

  const Prepared prepared(device, form, call.tokens, in_panels ? form.tokens : 1, weight.columns.shape[0],
                          rounds || (shifted && !in_panels));
  const Executable& prepare = weight.kernel(cpu_prepare_request, call.xs[0].dtype, form.x, form.step);
  for (std::int64_t first = 0; const ArrayView& x : call.xs) {
    prepare.run(
        {x, weight.columns, prepared.x.view, prepared.x_scales.view, first,
         std::int64_t{weight.packing.reordered ? 1 : 0}, std::int64_t{decoding.centre >> 4 * (form.digits - 1)}},
        nullptr);
    first += x.shape[0];
  }

  std::vector<float> bias_values(call.bias ? weight.rows() : 0);
  if (call.bias) read_row(*call.bias, 0, bias_values);
  const ArrayView bias = view_on(device, bias_values.data(), DType::float32, {std::ssize(bias_values)});
  const ArrayView byte_table = view_on(device, decoding.levels.data(), DType::uint8, {std::ssize(decoding.levels)});
  const Executable& kernel = in_panels ? weight.kernel(cpu_gemm_request, form)
                                       : weight.kernel(cpu_gemv_request, form, scheme.format.bits, decoding.decoder);
  const PackedWeight::Expert own = weight.expert(call.expert);
  const std::array<Argument, 21> arguments{
      prepared.x.view, prepared.x_scales.view,
      // w
      own.words, own.scale_blocks, own.global_scales, weight.values,
      // decoding
      weight.tables, byte_table, weight.packing.scale_block_size, weight.packing.span,
      std::int64_t{scheme.format.exponent_bits}, std::int64_t{shifted ? 1 : 0}, decoding.bias, decoding.unit,
      static_cast<double>(decoding.centre),
      // the rest
      bias, y, std::int64_t{cpu::threads_at_hand()}, weight.columns, std::int64_t{scheme.format.bits},
      static_cast<std::int64_t>(decoding.decoder)};
  kernel.run(std::span(arguments).first(kernel.kernel().parameters.size()), nullptr);  // the last three are for panels
}

}  // namespace

void narrow_on_cpu(const PackedWeight& weight, const ArrayView& sums, const ArrayView& y) {
  weight.kernel(cpu_narrow_request, y.dtype).run({sums, y}, nullptr);
}

void matmul_on_cpu(const MatmulCall& call) {
  const PackedWeight& weight = *call.weight;
  const DType dtype = call.ys[0].dtype;
  if (call.ys.size() == 1 && dtype == DType::float32 && call.ys[0].strides[1] == 1) {
    multiply(call, call.ys[0]);
    return;
  }
  const Array sums = new_array(*weight.device, DType::float32, {call.tokens, weight.rows()});
  multiply(call, sums.view);
  for (std::int64_t first = 0; const ArrayView& y : call.ys) {
    narrow_on_cpu(weight, slice(sums.view, first, y.shape[0]), y);
    first += y.shape[0];
  }
}

void dense_matmul_on_cpu(const ArrayView& x, const ArrayView& w, const ArrayView& y) {
  const auto is_matrix = [](const ArrayView& view) { return view.shape.size() == 2 && element_count(view.shape) > 0; };
  if (!is_matrix(x) || !is_matrix(w) || x.shape[1] != w.shape[1] || y.shape != Shape{x.shape[0], w.shape[0]}) {
    throw value_error("x, w and y have shapes {}, {} and {}, but must be [M, K], [N, K] and [M, N], and not empty",
                      bracketed(x.shape), bracketed(w.shape), bracketed(y.shape));
  }
  Device& device = device_named("cpu");
  std::vector<std::int32_t> sources(round_up(x.shape[1], 16), -1);
  std::iota(sources.begin(), sources.begin() + x.shape[1], 0);
  const Prepared prepared(device, {}, x.shape[0], CpuForm{}.tokens, std::ssize(sources), false);
  const ArrayView columns = view_on(device, sources.data(), DType::int32, {std::ssize(sources)});
  constexpr std::int64_t zero = 0;
  device.executable(cpu_prepare_request(DType::float32, DType::float32, 16))
      .run({x, columns, prepared.x.view, prepared.x_scales.view, zero, zero, zero}, nullptr);
  const ArrayView no_bias = view_on(device, nullptr, DType::float32, {0});
  device.executable(cpu_dense_request())
      .run({prepared.x.view, w, no_bias, y, std::int64_t{cpu::threads_at_hand()}}, nullptr);
}

}  // namespace bitlathe
