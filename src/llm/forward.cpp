#include "llm/forward.hpp"

#include <cmath>

#include "base/support/integers.hpp"
#include "base/types/dtype.hpp"
#include "ops/gating.hpp"
#include "ops/matmul/gpu_levels.hpp"
#include "ops/matmul/matmul.hpp"
#include "ops/moe/experts.hpp"
#include "ops/moe/top_k.hpp"
#include "ops/norm.hpp"
#include "ops/sampling.hpp"
#include "runtime/arrays.hpp"
#include "weights/decoding.hpp"

namespace bitlathe::llm {
namespace {

constexpr std::int64_t most_gemv_rows = 8;

std::optional<ArrayView> view_of(const std::optional<Array>& array) {
  return array ? std::optional(array->view) : std::nullopt;
}

// Of a matrix whose rows may lie apart.
ArrayView by_heads(ArrayView matrix, std::int64_t width) {
  matrix.shape = {matrix.shape[0], matrix.shape[1] / width, width};
  matrix.strides = {matrix.strides[0], width, 1};
  return matrix;
}

// How a branch ends: residual = (residual + after(branch)) * scale, and normed = next(residual).
struct Merge {
  std::optional<Array> after;
  const Norm* next = nullptr;  // without one, `normed` is a copy
  double scale = 1;
  bool may_fold = true;  // as only dense matmuls read `normed`
};

class ForwardPass {
 public:
  ForwardPass(const Decoder& model, const StepShape& shape, const StepMemory& memory)
      : model_(model),
        config_(model.config),
        shape_(shape),
        memory_(memory),
        arrays_(memory.arrays),
        carried_(memory.arrays.all),
        rows_(shape.rows),
        positions_(column_slice(memory.inputs.rows, 1, 1)) {}

  LaunchList launches() && {
    embed();
    for (std::size_t i = 0; i < model_.layers.size(); ++i) {
      const bool is_last = i + 1 == model_.layers.size();
      mix_tokens(i);
      if (is_last && shape_.outputs == 0) return std::move(list_);
      if (is_last && shape_.gathers) keep_outputs();
      project_output(i);
      feed_forward(i);
    }
    project_logits();
    sample();
    return std::move(list_);
  }

  StepPart embedding() && {
    embed();
    return {std::move(list_), {}};
  }

  StepPart sublayer(std::size_t number) && {
    const Layer& layer = model_.layers[number / 2];
    start_part(number % 2 == 0 ? layer.attention_norm : layer.mlp_norm);
    if (number % 2 == 0) {
      mix_tokens(number / 2);
      project_output(number / 2);
    } else {
      feed_forward(number / 2);
    }
    return {std::move(list_), std::move(inputs_)};
  }

  StepPart head() && {
    start_part(model_.final_norm);
    if (!model_.head.parts.empty()) project_logits();
    return {std::move(list_), std::move(inputs_)};
  }

 private:
  [[nodiscard]] ArrayView rows_of(const ArrayView& array) const { return slice(array, 0, rows_); }
  [[nodiscard]] ArrayView residual() const { return rows_of(carried_.residual); }
  [[nodiscard]] ArrayView normed() const { return rows_of(arrays_.normed); }
  [[nodiscard]] ArrayView branch() const { return rows_of(arrays_.branch); }

  [[nodiscard]] ArrayView attended(const LayerConfig& layer) const {
    return reshaped(carried_.attended, {rows_, config_.mixed_width(layer)});
  }

  // One of the matrices that an array has room for.
  [[nodiscard]] ArrayView matrix(const ArrayView& array, int number, std::int64_t width) const {
    return reshaped(slice(array, number, 1), {rows_, width});
  }

  // Whether each kernel has a block for every multiprocessor.
  [[nodiscard]] bool is_uniform() const {
    return config_.experts.count == 0 && !config_.gates_attention && config_.layer_input_width == 0 &&
           !list_.needs_host();
  }

  // Past the last attention, no other row matters.
  void keep_outputs() {
    const LayerConfig& last = config_.layers.back();
    const std::array all{residual(), attended(last), rows_of(carried_.layer_inputs)};
    std::tie(rows_, carried_) = std::pair(shape_.outputs, arrays_.kept);
    positions_.reset();
    const std::array kept{residual(), attended(last), rows_of(carried_.layer_inputs)};
    for (std::size_t i = 0; i < all.size() && all.at(i).shape[1] > 0; ++i)
      list_.append(gather_launches(all.at(i), memory_.inputs.output_rows, kept.at(i)));
  }

  void norm(RmsNorm call) {
    call.epsilon = config_.epsilon;
    list_.append(norm_launches(*model_.facts, call));
  }

  void start_part(const Norm& first) {
    is_part_ = true;
    norm({.residual = residual(), .weight = first.weight.view, .normed = normed()});
  }

  void note_input(const Linear::Part& part, const ArrayView& x) {
    if (is_part_) inputs_.push_back({&part, x, list_.launches.size()});
  }

  void look_up(const Linear& embedding, const ArrayView& out) {
    const PackedWeight& table = embedding.parts[0].weight.packed();
    add_dequantize(list_, table, table.all_experts(), reshaped(arrays_.tokens, {1, rows_}), out);
  }

  void embed() {
    const ArrayView given = with_axes_swapped(memory_.inputs.rows, 0, 1);
    list_.append(feed_back_launches({given.data, given.dtype, {rows_}, {given.strides[1]}, given.device},
                                    arrays_.results, rows_of(arrays_.tokens)));
    look_up(model_.embedding, residual());
    if (config_.layer_input_width > 0) embed_for_layers(model_.layer_embeddings);
    norm({.residual = residual(),
          .weight = model_.layers[0].attention_norm.weight.view,
          .normed = normed(),
          .scale = config_.embedding_scale});
  }

  // (table * sqrt(width) + norm(projection(embedding))) / sqrt(2), for each layer's part.
  void embed_for_layers(const LayerEmbeddings& embeddings) {
    const std::int64_t width = config_.layer_input_width;
    const std::int64_t all = carried_.layer_inputs.shape[1];
    const auto by_layers = [&](const ArrayView& array) { return reshaped(array, {rows_ * all / width, width}); };
    look_up(embeddings.table, matrix(arrays_.floats, 0, all));
    norm({.residual = residual(), .normed = normed()});
    project(embeddings.projection, matrix(arrays_.gated, 0, all));
    norm({.residual = by_layers(arrays_.floats),
          .normed = by_layers(carried_.layer_inputs),
          .scale = std::sqrt(static_cast<double>(width) / 2),
          .added = by_layers(arrays_.gated),
          .added_weight = embeddings.norm.view});
  }

  // A GPU rounds x only where that gains time, and so never where a row's bits must not depend on its batch.
  [[nodiscard]] std::optional<Activations> rounding_for(const Weight& weight, std::int64_t tokens) const {
    const bool on_cpu = model_.facts->target.family == Family::cpu;
    return on_cpu || (!model_.batch_invariant && gains_from_int8(weight.packed(), tokens)) ? model_.rounding
                                                                                           : std::nullopt;
  }

  void multiply(const ArrayView& x, const Linear::Part& part, const ArrayView& y, MatmulOptions options = {},
                const FoldedNorm& norm = {}, bool may_round = true) {
    note_input(part, x);
    if (part.bias) options.bias = part.bias->view;
    if (may_round) options.activations = rounding_for(part.weight, rows_);
    options.batch_invariant = model_.batch_invariant;
    list_.append(matmul_launches(x, part.weight, y, options, {model_.choose, norm, size_of(x.dtype) == 2}));
  }

  // Of the normed residual.
  void project(const Linear& linear, const ArrayView& y, bool may_round = true) {
    for (std::int64_t first = 0; const Linear::Part& part : linear.parts) {
      const std::int64_t count = part.weight.shape()[0];
      multiply(normed(), part, column_slice(y, first, count), {}, undivided_, may_round);
      first += count;
    }
  }

  ArrayView project_heads(const Layer& layer, const LayerConfig& sizes) {
    const std::int64_t width = config_.projected_width(sizes);
    ArrayView heads = column_slice(reshaped(arrays_.heads, {rows_, round_up(width, 16)}), 0, width);
    project(layer.projection, heads);
    return heads;
  }

  void attend(const Layer& layer, const ArrayView& heads, std::size_t number) {
    const LayerConfig& sizes = config_.layers[number];
    const ArrayView out = attended(sizes);
    const std::int64_t gates = config_.gates_attention ? out.shape[1] : 0;
    const LayerCache cache = memory_.cache.of_layer(model_, sizes.reads_cache_of.value_or(number));
    const Attention call{.heads = by_heads(column_slice(heads, gates, heads.shape[1] - gates), sizes.head_width),
                         .out = by_heads(out, sizes.head_width),
                         .keys = cache.keys,
                         .values = cache.values,
                         .scales = cache.scales,
                         .rows = memory_.inputs.rows,
                         .pages = memory_.inputs.pages,
                         .tiles = memory_.inputs.tiles,
                         .tile_rows = tile_rows(model_),
                         .singles = shape_.singles,
                         .splits = shape_.splits,
                         .rope = {model_.frequencies[sizes.rope].view, config_.ropes[sizes.rope].amplitude,
                                  view_of(layer.head_norms), config_.epsilon},
                         .window = sizes.window,
                         .scale = config_.attention_scale,
                         .sinks = view_of(layer.sinks)};
    list_.append(attention_launches(*model_.facts, call));
    if (gates > 0) add_gating(list_, column_slice(heads, 0, gates), out, out, activation_number("sigmoid"));
  }

  void recur(const DeltaWeights& weights, const ArrayView& inputs, std::size_t number) {
    const DeltaHeads& heads = config_.delta_heads;
    const ArrayView raw = matrix(arrays_.floats, 1, heads.outputs());
    const auto earlier = std::ranges::count(std::span(config_.layers).first(number), true, &LayerConfig::is_recurrent);
    add_gated_delta(list_, model_.facts->target,
                    {heads, inputs, matrix(arrays_.floats, 0, heads.channels()), raw, weights.taps.view,
                     weights.decays.view, memory_.cache.records(model_), earlier * heads.value_heads,
                     pages_in_state(model_), memory_.inputs.rows, memory_.inputs.pages, memory_.inputs.chunks});
    const ArrayView out = attended(config_.layers[number]);
    const Shape of_heads{rows_ * heads.value_heads, heads.value_width};
    norm({.residual = reshaped(raw, of_heads), .weight = weights.norm.view, .normed = reshaped(out, of_heads)});
    add_gating(list_, column_slice(inputs, heads.channels(), heads.outputs()), out, out, activation_number("silu"));
  }

  void mix_tokens(std::size_t number) {
    const Layer& layer = model_.layers[number];
    const ArrayView heads = project_heads(layer, config_.layers[number]);
    config_.layers[number].is_recurrent ? recur(layer.delta, heads, number) : attend(layer, heads, number);
  }

  void project_output(std::size_t number) {
    const Layer& layer = model_.layers[number];
    const LayerConfig& sizes = config_.layers[number];
    add_branch(layer.output, attended(sizes), {layer.after_attention_norm, &layer.mlp_norm, 1, !sizes.has_experts});
  }

  void feed_forward(std::size_t number) {
    const Layer& layer = model_.layers[number];
    const Norm& next = number + 1 < model_.layers.size() ? model_.layers[number + 1].attention_norm : model_.final_norm;
    const LayerConfig& sizes = config_.layers[number];
    const std::int64_t width = config_.layer_input_width;
    const Merge last{width > 0 ? layer.input.after_norm : layer.after_mlp_norm, &next, layer.scale};
    const Merge merge = width > 0 ? Merge{layer.after_mlp_norm} : last;
    if (sizes.has_experts) {
      add_to_residual(mix(layer, sizes), merge);
    } else {
      add_branch(layer.mlp.down, gate(layer.mlp.gate_up, sizes.intermediate), merge);
    }
    if (width == 0) return;
    const ArrayView gated = matrix(arrays_.gated, 0, width);
    const ArrayView own =
        column_slice(rows_of(carried_.layer_inputs), static_cast<std::int64_t>(number) * width, width);
    project(layer.input.gate, matrix(arrays_.gated, 1, width));
    add_gating(list_, matrix(arrays_.gated, 1, width), own, gated, activation_number(config_.activation));
    add_branch(layer.input.projection, gated, last);
  }

  // `multiply_part` is told whether its weight has both halves.
  ArrayView gated_by(const Linear& gate_up, std::int64_t width, const auto& multiply_part) {
    const auto place = [&](int i) { return matrix(arrays_.gated, i, width); };
    if (gate_up.parts.size() == 1) {
      multiply_part(gate_up.parts[0], place(0), true);
    } else {
      for (const int i : {0, 1}) multiply_part(gate_up.parts[i], place(i + 1), false);
      add_gating(list_, place(1), place(2), place(0), activation_number(config_.activation));
    }
    return place(0);
  }

  ArrayView gate(const Linear& gate_up, std::int64_t width) {
    return gated_by(gate_up, width, [&](const Linear::Part& part, const ArrayView& y, bool is_gated) {
      multiply(normed(), part, y,
               is_gated ? MatmulOptions{.activation = config_.activation, .gated = true} : MatmulOptions{}, undivided_);
    });
  }

  // A near tie decides which weights are read at all, so the router's x is never rounded.
  void route(const Experts& experts) {
    const ArrayView logits = rows_of(arrays_.router_logits);
    project(experts.router, logits, false);
    add_top_k(list_, {column_slice(logits, 0, config_.experts.count), rows_of(arrays_.expert_ids),
                      rows_of(arrays_.expert_weights), config_.experts.renormalizes, view_of(experts.scales)});
  }

  // From `normed` to `branch`.
  void run_experts(const Mlp& stacks) {
    const ExpertsConfig& sizes = config_.experts;
    if (model_.expert_cache)
      model_.expert_cache->add_fetch(list_, stacks.down.parts[0].weight, rows_of(arrays_.expert_ids), positions_);
    const auto run = [&](const ArrayView& x, const Linear::Part& part, const ArrayView& y, bool is_gated) {
      note_input(part, x);
      const bool adds_up = y.shape.size() == 2;
      list_.append(experts_launches(
          x, part.weight, rows_of(arrays_.expert_ids), y,
          {.routing_weights = adds_up ? std::optional(rows_of(arrays_.expert_weights)) : std::nullopt,
           .bias = view_of(part.bias),
           .activations = rounding_for(part.weight, rows_ * sizes.top_k / sizes.count)},
          {model_.choose, is_gated ? activation_number(config_.activation) : 0, is_gated, model_.batch_invariant}));
    };
    const ArrayView gated = gated_by(stacks.gate_up, sizes.top_k * sizes.intermediate,
                                     [&](const Linear::Part& part, const ArrayView& y, bool is_gated) {
                                       run(normed(), part, by_heads(y, sizes.intermediate), is_gated);
                                     });
    run(by_heads(gated, sizes.intermediate), stacks.down.parts[0], branch(), false);
  }

  // The sum of the experts and of the dense MLP, if there is one.
  ArrayView mix(const Layer& layer, const LayerConfig& sizes) {
    if (config_.experts.beside == ExpertsConfig::Beside::normed) return mix_normed(layer, sizes);
    route(layer.experts);
    run_experts(layer.experts.stacks);
    if (sizes.intermediate == 0) return branch();
    const ArrayView shared = gate(layer.mlp.gate_up, sizes.intermediate);
    ArrayView gates = column_slice(rows_of(arrays_.router_logits), config_.experts.count, 1);
    std::tie(gates.shape[1], gates.strides[1]) = std::pair(sizes.intermediate, 0);
    add_gating(list_, gates, shared, shared, activation_number("sigmoid"));
    multiply(shared, layer.mlp.down.parts[0], branch(), {.residual = branch()});
    return branch();
  }

  ArrayView mix_normed(const Layer& layer, const LayerConfig& sizes) {
    const Experts& experts = layer.experts;
    const ArrayView dense = matrix(arrays_.floats, 0, config_.hidden);
    const ArrayView sum = matrix(arrays_.floats, 1, config_.hidden);
    multiply(gate(layer.mlp.gate_up, sizes.intermediate), layer.mlp.down.parts[0], dense);
    norm({.residual = dense, .weight = experts.after_dense_norm.view, .normed = sum});
    norm({.residual = residual(), .weight = experts.router_norm.view, .normed = normed()});
    route(experts);
    norm({.residual = residual(), .weight = experts.norm.view, .normed = normed()});
    run_experts(experts.stacks);
    norm({.residual = sum,
          .normed = rows_of(arrays_.spare),
          .added = branch(),
          .added_weight = experts.after_norm.view});
    return rows_of(arrays_.spare);
  }

  void add_to_residual(const ArrayView& added, const Merge& merge) {
    norm({.residual = residual(),
          .weight = merge.next != nullptr ? std::optional(merge.next->weight.view) : std::nullopt,
          .normed = normed(),
          .scale = merge.scale,
          .added = added,
          .added_weight = view_of(merge.after)});
    undivided_ = {};
  }

  // With few rows on CUDA, a kernel for the norm would cost as much as a small matmul, so it is folded into the matmuls
  // on either side.
  void add_branch(const Linear& linear, const ArrayView& x, const Merge& merge) {
    const bool is_plain = !merge.after && merge.next != nullptr && merge.scale == 1;
    const bool may_fold = merge.may_fold && !is_part_ && !model_.batch_invariant && model_.facts->target.has("sm_80");
    if (!is_plain || !may_fold || rows_ > arrays_.squares.shape[0]) {
      multiply(x, linear.parts[0], branch());
      if (is_part_) inputs_.back().ends_sublayer = is_plain;
      return add_to_residual(branch(), merge);
    }
    const ArrayView squares = rows_of(arrays_.squares);
    multiply(x, linear.parts[0], residual(), {.residual = residual()}, {merge.next->scaled.view, normed(), squares});
    undivided_ = {.x_squares = squares, .epsilon = config_.epsilon, .weight_scale = merge.next->scale};
  }

  void project_logits() {
    project(model_.head, rows_of(arrays_.logits));
    if (shape_.rows <= most_gemv_rows && is_uniform()) list_.alternate_occupancy();
    if (config_.logit_cap) add_soft_cap(list_, rows_of(arrays_.logits), *config_.logit_cap);
  }

  void sample() {
    list_.append(sampling_launches({rows_of(arrays_.logits), memory_.inputs.settings, arrays_.results,
                                    shape_.has_histories ? memory_.histories : std::nullopt, shape_.filters,
                                    shape_.has_log_probabilities}));
  }

  // NOLINTBEGIN(*-avoid-const-or-ref-data-members): it lives for one call
  const Decoder& model_;
  const Config& config_;
  const StepShape& shape_;
  const StepMemory& memory_;
  const StepArrays& arrays_;
  // NOLINTEND(*-avoid-const-or-ref-data-members)
  StepArrays::Carried carried_;
  std::int64_t rows_;
  std::optional<ArrayView> positions_;  // of those rows, until they are gathered
  FoldedNorm undivided_;                // what is left to do of the last norm, if it was folded
  LaunchList list_;
  bool is_part_ = false;
  std::vector<MatmulInput> inputs_;  // of a part
};

}  // namespace

std::int64_t tile_rows(const Decoder& model) {
  std::int64_t narrowest = widest_head;
  for (const LayerConfig& layer : model.config.layers) narrowest = std::min(narrowest, layer.head_width);
  return query_tile_rows(model.facts->target, narrowest, model.activations);
}

LaunchList step_launches(const Decoder& model, const StepShape& shape, const StepMemory& memory) {
  return ForwardPass(model, shape, memory).launches();
}

StepPart embedding_part(const Decoder& model, const StepShape& shape, const StepMemory& memory) {
  return ForwardPass(model, shape, memory).embedding();
}

StepPart sublayer_part(const Decoder& model, const StepShape& shape, const StepMemory& memory, std::size_t sublayer) {
  return ForwardPass(model, shape, memory).sublayer(sublayer);
}

StepPart head_part(const Decoder& model, const StepShape& shape, const StepMemory& memory) {
  return ForwardPass(model, shape, memory).head();
}

}  // namespace bitlathe::llm
