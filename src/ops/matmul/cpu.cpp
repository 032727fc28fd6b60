#include <algorithm>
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

// x as kernels/matmul/cpu/activations.py leaves it, in groups of so many tokens.
struct Prepared {
  Prepared(LaunchList& list, const CpuForm& form, std::int64_t tokens, std::int64_t group_size, std::int64_t columns,
           bool has_scales)
      : room(round_up(tokens, group_size)),
        x(list.workspace(form.x, {room / group_size, group_size * columns})),
        x_scales(
            list.workspace(DType::float32, {x.shape[0], has_scales ? x.shape[1] / form.step * scales_per_step : 0})) {}

  std::int64_t room;  // for tokens
  ArrayView x;
  ArrayView x_scales;
};

// Tiles of bytes must leave their registers at each step to be scaled, so they gain little over VNNI, and late.
CpuForm form_of(const MatmulCall& call) {
  const PackedWeight& weight = *call.weight;
  const Target& target = weight.facts.target;
  if (call.activations && weight.levels) {
    const std::int64_t step = std::min<std::int64_t>(weight.packing.span, 32);
    if (target.has("amx") && step == byte_tiles.step && call.tokens() >= 128) return byte_tiles;
    return {DType::int8, step, digits_of(target, weight.levels->level_bits)};
  }
  const bool may_round_weights = call.xs[0].dtype == DType::bfloat16 && call.ys[0].dtype == DType::bfloat16 &&
                                 !call.batch_invariant && weight.magnitudes.finite;
  const bool in_tiles = target.has("amx") && call.tokens() > 16 && may_round_weights;
  return in_tiles && weight.magnitudes.boost(weight.scheme.format, DType::bfloat16) == 1.0 ? bfloat16_tiles : CpuForm{};
}

void multiply(LaunchList& list, const MatmulCall& call, const ArrayView& y) {
  const PackedWeight& weight = *call.weight;
  const Scheme& scheme = weight.scheme;
  const CpuForm form = form_of(call);
  const bool rounds = form.x == DType::int8;
  const CpuDecoding decoding = rounds ? *weight.levels : decoding_to_floats(scheme.format, weight.magnitudes.finite);
  const bool in_panels = call.tokens() > 2 || call.batch_invariant || decoding.decoder == CpuDecoder::listed;
  const bool shifted =
      is_shifted(scheme) || (rounds && (scheme.tables[zero_table] || decoding.bias != decoding.centre));

  const Prepared prepared(list, form, call.tokens(), in_panels ? form.tokens : 1, weight.columns.shape[0],
                          rounds || (shifted && !in_panels));
  for (std::int64_t first = 0; const ArrayView& x : call.xs) {
    const std::int64_t end = &x == &call.xs.back() ? prepared.room : first + x.shape[0];
    list.add(weight.kernel(cpu_prepare_request, x.dtype, form.x, form.step), x, weight.columns, prepared.x,
             prepared.x_scales, first, end, std::int64_t{weight.packing.reordered ? 1 : 0},
             std::int64_t{decoding.centre >> 4 * (form.digits - 1)});
    first = end;
  }

  const ArrayView bias = list.workspace(DType::float32, {call.bias ? weight.rows() : 0});
  if (call.bias) {
    list.add(
        [given = *call.bias](std::span<const ArrayView> arrays, Stream /*stream*/) {
          read_row(given, 0, {static_cast<float*>(arrays[0].data), static_cast<std::size_t>(given.shape[0])});
        },
        bias);
  }
  const ArrayView byte_table{rounds ? const_cast<std::uint8_t*>(weight.levels->levels.data()) : nullptr,
                             DType::uint8,
                             {rounds ? std::ssize(decoding.levels) : 0},
                             {1}};
  Launch& launch =
      list.add(in_panels ? weight.kernel(cpu_gemm_request, form)
                         : weight.kernel(cpu_gemv_request, form, scheme.format.bits, decoding.decoder),
               prepared.x, prepared.x_scales, weight.fields(weight.expert(call.expert)), weight.tables, byte_table,
               weight.packing.scale_block_size, weight.packing.span, std::int64_t{scheme.format.exponent_bits},
               std::int64_t{shifted ? 1 : 0}, decoding.bias, decoding.unit, static_cast<double>(decoding.centre), bias,
               y, std::int64_t{cpu::threads_at_hand()});
  if (in_panels)
    launch.arguments.insert(launch.arguments.end(), {weight.columns, std::int64_t{scheme.format.bits},
                                                     static_cast<std::int64_t>(decoding.decoder)});
}

}  // namespace

void add_cpu_matmul(LaunchList& list, const MatmulCall& call) {
  const PackedWeight& weight = *call.weight;
  const DType dtype = call.ys[0].dtype;
  if (call.ys.size() == 1 && dtype == DType::float32 && call.ys[0].strides[1] == 1)
    return multiply(list, call, call.ys[0]);
  const ArrayView results = list.workspace(DType::float32, {call.tokens(), weight.rows()});
  multiply(list, call, results);
  for (std::int64_t first = 0; const ArrayView& y : call.ys) {
    list.add(weight.kernel(cpu_narrow_request, dtype), slice(results, first, y.shape[0]), y);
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
  LaunchList list;
  const Prepared prepared(list, {}, x.shape[0], CpuForm{}.tokens, std::ssize(sources), false);
  const ArrayView columns = view_on(device, sources.data(), DType::int32, {std::ssize(sources)});
  constexpr std::int64_t zero = 0;
  list.add(std::make_shared<LazyKernel>(cpu_prepare_request(DType::float32, DType::float32, 16)), x, columns,
           prepared.x, prepared.x_scales, zero, prepared.room, zero, zero);
  list.add(std::make_shared<LazyKernel>(cpu_dense_request()), prepared.x, w, list.workspace(DType::float32, {0}), y,
           std::int64_t{cpu::threads_at_hand()});
  bound_to(device, std::move(list))(nullptr);
}

}  // namespace bitlathe
