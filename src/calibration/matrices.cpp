#include "calibration/matrices.hpp"

#include <algorithm>
#include <set>

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"
#include "checkpoints/choice.hpp"
#include "llm/config.hpp"
#include "runtime/arrays.hpp"

namespace bitlathe::calibration {
namespace {

constexpr std::string_view weight_suffix = ".weight";

ArrayView with_k_last(const ArrayView& view, bool is_transposed) {
  const int rank = static_cast<int>(view.shape.size());
  return is_transposed ? with_axes_swapped(view, rank - 2, rank - 1) : view;
}

// GPT-2's Conv1D holds its weight as [K, N].
bool is_conv1d(const std::string& module, const std::string& model) {
  return (model == "gpt2" || model == "openai-gpt" || model == "imagegpt" || model == "decision_transformer") &&
         checkpoints::matches_any(module, {"*.attn.*", "*.mlp.*", "*.crossattention.*"});
}

// transformers' two stacks are [E, 2 I, H] and [E, H, I]. Of the models that transpose them, it can run only gpt-oss on
// packed ones.
bool is_stack_of_experts(const std::string& module, const checkpoints::Entries& entries, const std::string& model) {
  if (checkpoints::matches_any(module, {"blk.*.ffn_*_exps"})) return true;
  if (!checkpoints::matches_any(module, {"experts.gate_up_proj", "experts.down_proj"})) return false;
  const auto shape_of = [&](const char* stack) {
    const auto found = entries.find(module.substr(0, module.rfind('.') + 1) + stack);
    const bool is_there = found != entries.end() && found->second.array.view.shape.size() == 3;
    return is_there ? with_k_last(found->second.array.view, model == "gpt_oss").shape : Shape(3);
  };
  const Shape down = shape_of("down_proj");
  return down[0] > 0 && shape_of("gate_up_proj") == Shape{down[0], 2 * down[2], down[1]};
}

// Some other models, such as Mamba, read their output layer's weight as a tensor.
bool has_known_architecture(const checkpoints::Checkpoint& checkpoint) try {
  if (!checkpoint.metadata) llm::read_config(checkpoint.config, checkpoints::Audit({"*"}));
  return true;
} catch (const Error&) {
  return false;
}

// A layer's experts are multiplied as two stacks, which the loaders take both quantized or both in floats.
void check_whole_experts(const std::vector<std::string>& modules, const std::set<std::string>& chosen) {
  std::map<std::string, std::string> first_of_layers;
  for (const std::string& module : modules) {
    const std::size_t at = module.find(".experts.");
    const std::string& first =
        at != std::string::npos ? first_of_layers.emplace(module.substr(0, at), module).first->second : module;
    if (chosen.contains(first) != chosen.contains(module))
      throw value_error("the patterns take only one of '{}' and '{}', but must take all of a layer's experts or none",
                        first, module);
  }
}

}  // namespace

Shape Matrix::shape() const { return with_k_last(entry.array.view, is_transposed).shape; }

Array Matrix::open() const {
  const Array stored = open_array(entry);
  return {with_k_last(stored.view, is_transposed), stored.memory};
}

// 8-bit floats are codes, whose scales lie elsewhere.
std::vector<Matrix> chosen_matrices(const checkpoints::Checkpoint& checkpoint, const Selection& selection) {
  const std::string model = checkpoint.config["model_type"].word();
  std::vector<Matrix> matrices;
  std::vector<std::string> modules;
  for (const auto& [name, entry] : checkpoint.entries) {
    const ArrayView& view = entry.array.view;
    const bool is_weight = name.ends_with(weight_suffix);
    const std::string module = name.substr(0, name.size() - (is_weight ? weight_suffix.size() : 0));
    const bool is_stack = view.shape.size() == 3 && is_stack_of_experts(module, checkpoint.entries, model);
    if (!(is_stack || (view.shape.size() == 2 && is_weight)) || !is_float(view.dtype) || size_of(view.dtype) == 1 ||
        std::min(view.shape.end()[-2], view.shape.back()) < min_group_size || view.shape[0] == 0)
      continue;
    const bool is_outer =
        module == "output" || checkpoints::matches_any(module, {"embed_tokens", "embed_tokens_per_layer", "lm_head",
                                                                "token_embd", "per_layer_token_embd"});
    matrices.push_back({name, module, entry, is_stack ? model == "gpt_oss" : is_conv1d(module, model), is_outer});
    modules.push_back(module);
  }
  const std::vector<std::string> listed = checkpoints::chosen_modules(modules, selection.only, selection.skip);
  const std::set<std::string> chosen(listed.begin(), listed.end());
  check_whole_experts(modules, chosen);
  const bool takes_outer = selection.takes_outer && selection.only.empty() && has_known_architecture(checkpoint);
  std::erase_if(matrices, [&](const Matrix& matrix) {
    const bool is_added = matrix.is_outer && takes_outer && !checkpoints::matches_any(matrix.module, selection.skip);
    return !is_added && !chosen.contains(matrix.module);
  });
  return matrices;
}

}  // namespace bitlathe::calibration
