#include "bundling/llm.hpp"

#include <bit>

#include "llm/loaded_model.hpp"
#include "llm/loader.hpp"

namespace bitlathe::bundle {
namespace {

// A prompt's rows, and as many sequences that decode, with their keys whole and split.
std::vector<llm::StepShape> step_shapes(const Target& target, std::int64_t most_rows) {
  const llm::StepShape largest = llm::largest_step(target);
  std::vector<llm::StepShape> shapes;
  for (std::int64_t rows = 0; rows < std::min(most_rows, largest.rows);) {
    rows = llm::padded_count(target, rows + 1);
    shapes.push_back({.rows = rows, .tiles = 1, .outputs = 1, .gathers = true, .has_log_probabilities = true});
    for (const std::int64_t splits : {std::int64_t{1}, most_attention_splits}) {
      if (rows <= largest.outputs) shapes.push_back({.rows = rows, .singles = rows, .outputs = rows, .splits = splits});
    }
  }
  return shapes;
}

}  // namespace

std::optional<std::string> add_language_model(TargetKernels& kernels, const std::filesystem::path& path,
                                              const Order& order) {
  const Target& target = kernels.facts.target;
  llm::Decoder model;
  try {
    model = llm::load_decoder(llm::open_model(path, order.ignore), {.weights = order.weights, .ignore = order.ignore},
                              kernels.facts, nullptr);
  } catch (const Error& error) {
    return error.what();
  }
  if (target.family == Family::cpu) return std::nullopt;
  model.choose = kernels.chooser();
  for (const llm::Linear* table : {&model.embedding, &model.layer_embeddings.table}) {
    for (const llm::Linear::Part& part : table->parts) kernels.add(packing_kernels(part.weight.packed()));
  }
  for (const Weight& weight : model.multiplied_weights()) kernels.add(packing_kernels(weight.packed()));
  if (model.config.experts.count > 0 && target.family == Family::cuda) kernels.add(ExpertCache::kernels());
  void* const unread = std::bit_cast<void*>(std::intptr_t{1} << 40);
  const llm::StepArrays arrays(model, llm::largest_step(target), unread);
  for (const llm::StepShape& shape : step_shapes(target, order.max_m))
    kernels.add(
        step_launches(model, shape, {{shape, 1, unread, kernels.facts.memory}, arrays, {unread}, {}}).kernels());
  return std::nullopt;
}

}  // namespace bitlathe::bundle
