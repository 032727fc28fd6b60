#include "llm/step.hpp"

#include <algorithm>
#include <bit>

#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "ops/attention.hpp"
#include "ops/matmul/epilogue.hpp"
#include "ops/sampling.hpp"

namespace bitlathe::llm {
namespace {

template <typename Line>
constexpr std::int64_t words_in = sizeof(Line) / sizeof(std::int32_t);

// The array that comes after the first `size` bytes of a block, which it adds to.
ArrayView next_array(void* address, std::int64_t& size, const std::string& memory, DType dtype, const Shape& shape) {
  ArrayView array{std::bit_cast<void*>(std::bit_cast<std::intptr_t>(address) + size), dtype, shape,
                  row_major_strides(shape), memory};
  size += round_up(bytes_of(array), 256);
  return array;
}

// The most that any layer needs for a row.
struct Widths {
  explicit Widths(const Decoder& model) {
    const Config& config = model.config;
    layer_inputs = std::ssize(config.layers) * config.layer_input_width;
    norms_experts = config.experts.beside == ExpertsConfig::Beside::normed;
    floats = std::max({config.delta_heads.channels(), layer_inputs, norms_experts ? config.hidden : 0});
    gated = std::max(config.experts.top_k * config.experts.intermediate, layer_inputs);
    for (const LayerConfig& layer : config.layers) {
      heads = std::max(heads, config.projected_width(layer));
      attended = std::max(attended, config.mixed_width(layer));
      gated = std::max(gated, layer.intermediate);
    }
    gates_apart =
        layer_inputs > 0 || std::ranges::any_of(model.layers, [](const Layer& layer) {
          const bool is_unknown = layer.projection.parts.empty();  // as it is not loaded yet
          return is_unknown || layer.mlp.gate_up.parts.size() > 1 || layer.experts.stacks.gate_up.parts.size() > 1;
        });
  }

  std::int64_t heads = 0;
  std::int64_t attended = 0;
  std::int64_t gated = 0;
  std::int64_t floats = 0;
  std::int64_t layer_inputs = 0;
  bool gates_apart = false;
  bool norms_experts = false;
};

}  // namespace

// A CPU's matmul takes 256 tokens at a time anyway, and more would only take memory.
StepLimits step_limits(const Target& target) {
  return target.has("warps") && !target.simulated ? StepLimits{4096, 256} : StepLimits{256, 64};
}

std::int64_t padded_count(const Target& target, std::int64_t count) {
  if (target.family == Family::cpu || count == 0) return count;
  if (count <= 8) return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(count));
  return round_up(count, count <= 32 ? 8 : count <= 128 ? 16 : count <= 512 ? 32 : 128);
}

StepShape largest_step(const Target& target) {
  const StepLimits limits = step_limits(target);
  const std::int64_t rows = padded_count(target, limits.prompt_rows + limits.sequences);
  return {.rows = rows, .tiles = rows, .chunks = limits.sequences, .outputs = limits.sequences};
}

// A prompt's rows, and as many sequences that decode, with their keys whole and split.
std::vector<StepShape> shapes_with_all_kernels(const Target& target, std::int64_t most_rows) {
  const StepShape largest = largest_step(target);
  std::vector<StepShape> shapes;
  for (std::int64_t rows = 0; rows < std::min(most_rows, largest.rows);) {
    rows = padded_count(target, rows + 1);
    shapes.push_back({.rows = rows, .tiles = 1, .outputs = 1, .gathers = true, .has_log_probabilities = true});
    for (const std::int64_t splits : {std::int64_t{1}, most_attention_splits}) {
      if (rows <= largest.outputs) shapes.push_back({.rows = rows, .singles = rows, .outputs = rows, .splits = splits});
    }
  }
  return shapes;
}

StepInputs::StepInputs(const StepShape& shape, std::int64_t most_listed, void* address, const std::string& memory) {
  const auto next = [&](const Shape& extents) { return next_array(address, size, memory, DType::int32, extents); };
  settings = next({shape.outputs, words_in<ChoiceSettings>});
  rows = next({shape.rows, words_in<TokenRow>});
  tiles = next({shape.tiles, words_in<QueryTile>});
  chunks = next({shape.chunks, words_in<QueryTile>});
  output_rows = next({shape.outputs});
  pages = next({most_listed});
}

StepArrays::StepArrays(const Decoder& model, const StepShape& largest, void* address) {
  const Config& config = model.config;
  const auto next = [&](DType dtype, const Shape& shape) {
    return next_array(address, size, model.facts->memory, dtype, shape);
  };
  const std::int64_t rows = largest.rows;
  results = next(DType::int32, {largest.outputs, words_in<Choice>});
  tokens = next(DType::int32, {rows});
  const Widths widths(model);
  for (const auto& [carried, count] : {std::pair(&all, rows), std::pair(&kept, largest.outputs)}) {
    *carried = {next(DType::float32, {count, config.hidden}), next(model.activations, {count, widths.attended}),
                next(model.activations, {count, widths.layer_inputs})};
  }
  squares = next(DType::float32, {FoldedNorm::few_tokens, ceil_div(config.hidden, FoldedNorm::squared)});
  normed = next(model.activations, {rows, config.hidden});
  heads = next(model.activations, {rows, round_up(widths.heads, 16)});
  gated = next(model.activations, {widths.gates_apart ? 3 : 1, rows, widths.gated});
  branch = next(model.activations, {rows, config.hidden});
  spare = next(model.activations, {widths.norms_experts ? rows : 0, config.hidden});
  floats = next(DType::float32, {2, rows, widths.floats});
  router_logits = next(DType::float32, {rows, round_up(config.experts.logits(), 16)});
  expert_ids = next(DType::int32, {rows, config.experts.top_k});
  expert_weights = next(DType::float32, {rows, config.experts.top_k});
  logits = next(DType::float32, {largest.outputs, config.vocabulary});
}

}  // namespace bitlathe::llm
