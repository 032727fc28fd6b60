#include "bundling/llm.hpp"

#include <bit>

#include "llm/loaded_model.hpp"
#include "llm/loader.hpp"

namespace bitlathe::bundle {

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
  for (const llm::StepShape& shape : llm::shapes_with_all_kernels(target, order.max_m))
    kernels.add(
        step_launches(model, shape, {{shape, 1, unread, kernels.facts.memory}, arrays, {unread}, {}}).kernels());
  return std::nullopt;
}

}  // namespace bitlathe::bundle
