#include <algorithm>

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
  Prepared(LaunchList& list, const CpuForm& form, std::int64_t tokens, std::int64_t together, std::int64_t columns,
           bool has_scales)
      : room(round_up(tokens, together)),
        group_size(together),
        x(list.workspace(form.x, {room / group_size, group_size * columns})),
        x_scales(
            list.workspace(DType::float32, {x.shape[0], has_scales ? x.shape[1] / form.step * scales_per_step : 0})) {}

  std::int64_t room;  // for tokens
  std::int64_t group_size;
  ArrayView x;
  ArrayView x_scales;
};

bool is_in_panels(const MatmulCall& call) { return call.tokens() > 2 || call.batch_invariant; }

// Tiles of bytes must leave their registers at each step to be scaled, so they gain little over VNNI, and late.
CpuForm form_of(const MatmulCall& call) {
  const PackedWeight& weight = *call.weight;
  const Target& target = weight.facts.target;
  if (call.activations && weight.levels) {
    const std::int64_t step = std::min<std::int64_t>(weight.packing.span, 32);
    if (target.has("amx") && step == byte_tiles.step && call.tokens() >= 128) return byte_tiles;
    return {DType::int8, step, digits_of(target, weight.levels->level_bits, step)};
  }
  const bool is_two_bits = weight.scheme.format.kind == Format::Kind::integer && weight.scheme.format.bits == 2 &&
                           !weight.scheme.tables[zero_table];  // which the tables could not take off exactly
  if (target.has("avx512") && is_two_bits && !is_in_panels(call) && weight.rows() >= 256) return in_tables;
  const bool may_round_weights = call.xs[0].dtype == DType::bfloat16 && call.epilogues[0].y.dtype == DType::bfloat16 &&
                                 !call.batch_invariant && weight.magnitudes.finite;
  const bool in_tiles = target.has("amx") && call.tokens() > 16 && may_round_weights;
  return in_tiles && weight.magnitudes.boost(weight.scheme.format, DType::bfloat16) == 1.0 ? bfloat16_tiles : CpuForm{};
}

void multiply(LaunchList& list, const MatmulCall& call, const Epilogue& epilogue) {
  const PackedWeight& weight = *call.weight;
  const Scheme& scheme = weight.scheme;
  const CpuForm form = form_of(call);
  const bool rounds = form.x == DType::int8;
  const bool by_levels = rounds || form.tabulated;
  const CpuDecoding decoding = by_levels ? *weight.levels : decoding_to_floats(scheme.format, weight.magnitudes.finite);
  const bool in_panels = is_in_panels(call) || decoding.decoder == CpuDecoder::listed;
  const bool shifted =
      is_shifted(scheme) || (by_levels && (scheme.tables[zero_table] || decoding.bias != decoding.centre));

  const Prepared prepared(list, form, call.tokens(), in_panels ? form.tokens : 1, weight.packing.columns(),
                          rounds || (shifted && !in_panels));
  for (std::int64_t first = 0; const ArrayView& part : call.xs) {
    const std::int64_t end = &part == &call.xs.back() ? prepared.room : first + part.shape[0];
    list.add(weight.kernel(cpu_prepare_request, part.dtype, form.x, form.step), part, weight.columns, prepared.x,
             prepared.x_scales, first, end, prepared.group_size,
             std::int64_t{decoding.centre >> 4 * (form.digits - 1)});
    first = end;
  }

  ArrayView x = prepared.x;
  if (form.tabulated) {
    x = list.workspace(DType::float32, {x.shape[0], 8 * x.shape[1]});
    list.add(weight.kernel(cpu_tabulate_request), prepared.x, x, decoding.bias);
  }

  const ArrayView byte_table{rounds ? const_cast<std::uint8_t*>(weight.levels->levels.data()) : nullptr,
                             DType::uint8,
                             {rounds ? std::ssize(decoding.levels) : 0},
                             {1}};
  const std::array<Argument, 8> decoding_fields{
      weight.columns,
      byte_table,
      scheme.columns,
      static_cast<std::int64_t>(weight.packing.grid != nullptr ? CpuDecoder::grid : decoding.decoder),
      std::int64_t{shifted ? 1 : 0},
      decoding.bias,
      decoding.unit,
      static_cast<double>(decoding.centre)};
  list.add(weight.kernel(in_panels ? cpu_gemm_request : cpu_gemv_request, form), x, prepared.x_scales,
           weight.fields(weight.expert(call.expert)), weight.scheme_arguments(), decoding_fields,
           epilogue.fields(scheme.columns), std::int64_t{cpu::threads_at_hand()});
}

// The kernels' epilogue takes one dense matrix of float32 for each array. Any other passes through the workspace.
class Conversions {
 public:
  Conversions(LaunchList& list, const PackedWeight& weight) : list_(&list), weight_(&weight) {}

  ArrayView input(const std::vector<ArrayView>& parts) { return staged(parts, false); }
  ArrayView output(const std::vector<ArrayView>& parts) { return staged(parts, true); }

  void add_outputs() {
    for (const auto& [source, target] : outputs_) convert(source, target);
  }

 private:
  ArrayView staged(const std::vector<ArrayView>& parts, bool is_output) {
    const ArrayView& first = parts[0];
    if (parts.size() == 1 && first.dtype == DType::float32 && first.strides[1] == 1) return first;
    ArrayView whole = list_->workspace(DType::float32, {std::ssize(parts) * first.shape[0], first.shape[1]});
    for (std::int64_t i = 0; i < std::ssize(parts); ++i) {
      const ArrayView rows = slice(whole, i * first.shape[0], first.shape[0]);
      is_output ? static_cast<void>(outputs_.emplace_back(rows, parts[i])) : convert(parts[i], rows);
    }
    return whole;
  }

  void convert(const ArrayView& source, const ArrayView& target) {
    list_->add(weight_->kernel(cpu_convert_request, source.dtype, target.dtype), source, target);
  }

  LaunchList* list_;
  const PackedWeight* weight_;
  std::vector<std::pair<ArrayView, ArrayView>> outputs_;
};

}  // namespace

void add_cpu_matmul(LaunchList& list, const MatmulCall& call) {
  std::vector<ArrayView> ys;
  std::vector<ArrayView> residuals;
  for (const Epilogue& part : call.epilogues) {
    ys.push_back(part.y);
    if (part.residual) residuals.push_back(*part.residual);
  }
  Conversions floats(list, *call.weight);
  Epilogue epilogue = call.epilogues[0];
  epilogue.y = floats.output(ys);
  if (epilogue.bias) epilogue.bias = floats.input({*epilogue.bias});
  if (epilogue.residual) epilogue.residual = floats.input(residuals);
  if (epilogue.norm.weight) epilogue.norm.weight = floats.input({*epilogue.norm.weight});
  if (epilogue.norm.normed) epilogue.norm.normed = floats.output({*epilogue.norm.normed});
  multiply(list, call, epilogue);
  floats.add_outputs();
}

void dense_matmul_on_cpu(const ArrayView& x, const ArrayView& w, const ArrayView& y) {
  const auto is_matrix = [](const ArrayView& view) { return view.shape.size() == 2 && element_count(view.shape) > 0; };
  if (!is_matrix(x) || !is_matrix(w) || x.shape[1] != w.shape[1] || y.shape != Shape{x.shape[0], w.shape[0]}) {
    throw value_error("x, w and y have shapes {}, {} and {}, but must be [M, K], [N, K] and [M, N], and not empty",
                      bracketed(x.shape), bracketed(w.shape), bracketed(y.shape));
  }
  Device& device = device_named("cpu");
  LaunchList list;
  const Prepared prepared(list, {}, x.shape[0], CpuForm{}.tokens, round_up(x.shape[1], 16), false);
  constexpr std::int64_t zero = 0;
  list.add(std::make_shared<LazyKernel>(cpu_prepare_request(DType::float32, DType::float32, 16)), x, Argument(),
           prepared.x, prepared.x_scales, zero, prepared.room, prepared.group_size, zero);
  list.add(std::make_shared<LazyKernel>(cpu_dense_request()), prepared.x, w, Epilogue{y}.fields(x.shape[1]),
           std::int64_t{cpu::threads_at_hand()});
  bound_to(device, std::move(list))(nullptr);
}

}  // namespace bitlathe
