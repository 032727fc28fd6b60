#include "llm/forward.hpp"

#include "base/types/dtype.hpp"
#include "ops/matmul/matmul.hpp"
#include "ops/norm.hpp"
#include "ops/requests.hpp"
#include "ops/sampling.hpp"
#include "runtime/arrays.hpp"
#include "weights/decoding.hpp"

namespace bitlathe::llm {
namespace {

constexpr std::int64_t most_gemv_rows = 8;

class ForwardPass {
 public:
  ForwardPass(const Decoder& model, const StepShape& shape, const StepMemory& memory)
      : model_(model),
        config_(model.config),
        shape_(shape),
        memory_(memory),
        arrays_(memory.arrays),
        rows_(shape.rows) {}

  LaunchList launches() && {
    embed(model_.layers[0].attention_norm);
    for (std::size_t i = 0; i < model_.layers.size(); ++i) {
      const Layer& layer = model_.layers[i];
      const bool is_last = i + 1 == model_.layers.size();
      project(layer.qkv, rows_of(arrays_.heads));
      attend(layer, i);
      if (is_last && shape_.outputs == 0) return std::move(list_);
      if (is_last && shape_.gathers) keep_outputs();
      add_branch(layer.output, rows_of(arrays_.attended), layer.after_attention_norm, layer.mlp_norm);
      add_branch(layer.down, gate(layer.gate_up), layer.after_mlp_norm,
                 is_last ? model_.final_norm : model_.layers[i + 1].attention_norm);
    }
    project(model_.head, rows_of(arrays_.logits));
    if (shape_.rows <= most_gemv_rows) list_.alternate_occupancy();
    sample();
    return std::move(list_);
  }

 private:
  [[nodiscard]] ArrayView rows_of(const ArrayView& array) const { return slice(array, 0, rows_); }

  // Past the last attention, no other row matters.
  void keep_outputs() {
    rows_ = shape_.outputs;
    for (const auto& [all, kept] :
         {std::tie(arrays_.residual, arrays_.output_residual), std::tie(arrays_.attended, arrays_.output_attended)})
      list_.append(gather_launches(std::exchange(all, kept), memory_.inputs.output_rows, rows_of(kept)));
  }

  void embed(const Norm& norm) {
    const ArrayView tokens = rows_of(arrays_.tokens);
    const ArrayView given = with_axes_swapped(memory_.inputs.rows, 0, 1);
    list_.append(feed_back_launches({given.data, given.dtype, {shape_.rows}, {given.strides[1]}, given.device},
                                    arrays_.results, tokens));
    const PackedWeight& table = model_.embedding.parts[0].weight.packed();
    add_dequantize(list_, table, table.all_experts(), reshaped(tokens, {1, shape_.rows}), rows_of(arrays_.residual));
    list_.append(norm_launches(*model_.facts, {rows_of(arrays_.residual), norm.weight.view, rows_of(arrays_.normed),
                                               config_.epsilon, config_.embedding_scale}));
  }

  void multiply(const ArrayView& x, const Linear::Part& part, const ArrayView& y, MatmulOptions options = {},
                const FoldedNorm& norm = {}) {
    if (part.bias) options.bias = part.bias->view;
    options.activations = model_.rounding;
    options.batch_invariant = model_.batch_invariant;
    list_.append(matmul_launches(x, part.weight, y, options, {model_.choose, norm, size_of(x.dtype) == 2}));
  }

  // Of the normed residual.
  void project(const Linear& linear, const ArrayView& y) {
    for (std::int64_t first = 0; const Linear::Part& part : linear.parts) {
      const std::int64_t count = part.weight.shape()[0];
      multiply(rows_of(arrays_.normed), part, column_slice(y, first, count), {}, undivided_);
      first += count;
    }
  }

  void attend(const Layer& layer, std::size_t number) {
    const auto [window, rope] = config_.layers[number];
    const auto by_heads = [&](const ArrayView& array) {
      return reshaped(array, {shape_.rows, array.shape[1] / config_.head_width, config_.head_width});
    };
    const Attention call{.heads = by_heads(arrays_.heads),
                         .out = by_heads(arrays_.attended),
                         .keys = memory_.cache.keys(model_, number),
                         .values = memory_.cache.values(model_, number),
                         .rows = memory_.inputs.rows,
                         .pages = memory_.inputs.pages,
                         .tiles = memory_.inputs.tiles,
                         .singles = shape_.singles,
                         .splits = shape_.splits,
                         .rope = {model_.frequencies[rope].view, config_.ropes[rope].amplitude, view_of(layer.qk_norms),
                                  config_.epsilon},
                         .window = window,
                         .scale = config_.attention_scale};
    list_.append(attention_launches(*model_.facts, call));
  }

  ArrayView gate(const Linear& gate_up) {
    const auto matrix = [&](int i) { return reshaped(slice(arrays_.gated, i, 1), {rows_, config_.intermediate}); };
    const ArrayView x = rows_of(arrays_.normed);
    if (gate_up.parts.size() == 1) {
      multiply(x, gate_up.parts[0], matrix(0), {.activation = config_.activation, .gated = true}, undivided_);
    } else {
      for (const int i : {0, 1}) multiply(x, gate_up.parts[i], matrix(i + 1), {}, undivided_);
      list_.add(lazy(gate_request(model_.activations)), matrix(1), matrix(2), matrix(0),
                std::int64_t{activation_number(config_.activation)});
    }
    return matrix(0);
  }

  // residual += after(linear(x)), and normed = next(residual). With few rows on CUDA, a kernel for that would cost as
  // much as a small matmul, so the norm is folded into the matmuls on either side.
  void add_branch(const Linear& linear, const ArrayView& x, const std::optional<Array>& after, const Norm& next) {
    const ArrayView residual = rows_of(arrays_.residual);
    if (model_.facts->target.has("sm_80") && rows_ <= arrays_.squares.shape[0] && !after && !model_.batch_invariant) {
      const ArrayView squares = rows_of(arrays_.squares);
      multiply(x, linear.parts[0], residual, {.residual = residual},
               {next.scaled.view, rows_of(arrays_.normed), squares});
      undivided_ = {.x_squares = squares, .epsilon = config_.epsilon, .weight_scale = next.scale};
      return;
    }
    multiply(x, linear.parts[0], rows_of(arrays_.branch));
    list_.append(norm_launches(*model_.facts, {.residual = residual,
                                               .weight = next.weight.view,
                                               .normed = rows_of(arrays_.normed),
                                               .epsilon = config_.epsilon,
                                               .added = rows_of(arrays_.branch),
                                               .added_weight = view_of(after)}));
    undivided_ = {};
  }

  void sample() {
    list_.append(sampling_launches({rows_of(arrays_.logits), memory_.inputs.settings, arrays_.results,
                                    shape_.has_histories ? memory_.histories : std::nullopt, shape_.filters,
                                    shape_.has_log_probabilities}));
  }

  static std::optional<ArrayView> view_of(const std::optional<Array>& array) {
    return array ? std::optional(array->view) : std::nullopt;
  }

  // NOLINTBEGIN(*-avoid-const-or-ref-data-members): it lives for one call
  const Decoder& model_;
  const Config& config_;
  const StepShape& shape_;
  const StepMemory& memory_;
  // NOLINTEND(*-avoid-const-or-ref-data-members)
  StepArrays arrays_;
  std::int64_t rows_;
  FoldedNorm undivided_;  // what is left to do of the last norm, if it was folded
  LaunchList list_;
};

}  // namespace

LaunchList step_launches(const Decoder& model, const StepShape& shape, const StepMemory& memory) {
  return ForwardPass(model, shape, memory).launches();
}

}  // namespace bitlathe::llm
