#include "llm/loaded_model.hpp"

#include <algorithm>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "checkpoints/model.hpp"
#include "llm/loader.hpp"

namespace bitlathe::llm {
namespace {

// With a state, and the snapshot that it starts from.
std::int64_t pages_for(const Decoder& model, std::int64_t tokens) {
  return ceil_div(tokens, page_tokens) + 2 * pages_in_state(model);
}

// In the lists of a step's sequences, where a page that they share counts for each.
std::int64_t most_listed(const Decoder& model, std::int64_t context) {
  return (pages_for(model, context) + 1) * step_limits(model.facts->target).sequences;
}

// A card keeps a tenth free for graphs, workspaces and other programs. A host keeps over half, and so does a
// card that must copy the cache to grow it.
std::int64_t most_pages(const Decoder& model, Device& device, const LLMOptions& options) {
  const Target& target = device.facts.target;
  const std::int64_t context = options.context.value_or(model.config.context);
  if (context < 1 || context > model.config.context)
    throw value_error("context is {}, but for this model it must be from 1 to {}", context, model.config.context);
  const StepShape largest = largest_step(target);
  const std::int64_t for_sampling = largest.outputs * model.config.vocabulary * sampling_bytes_per_logit;
  const std::int64_t free = device.free_memory() - StepArrays(model, largest, nullptr).size - for_sampling;
  const bool keeps_half = device.facts.memory == "cpu" ? !options.cache_limit : !device.reserve(1);
  const std::int64_t room = std::min(options.cache_limit.value_or(free), free / 20 * (keeps_half ? 9 : 18));
  const std::int64_t needed = pages_for(model, options.context.value_or(1)) * page_size(model);
  if (needed > room) {
    throw system_error(
        "a context of {} tokens needs {:.1f} MB of cache, but {:.1f} MB are {}; choose {}{}",
        options.context.value_or(page_tokens), static_cast<double>(needed) / 1e6,
        std::max(static_cast<double>(room), 0.0) / 1e6,
        room == options.cache_limit ? "allowed" : text("left on {} beside the weights", device.facts.name),
        options.context > page_tokens ? "a shorter context, or " : "",
        room == options.cache_limit ? "a higher cache_limit" : "a smaller model");
  }
  return std::min(room / page_size(model), most_listed(model, context));
}

}  // namespace

checkpoints::Checkpoint open_model(const std::filesystem::path& path, const std::vector<std::string>& ignore,
                                   const std::shared_ptr<checkpoints::Mirror>& mirror) {
  const checkpoints::Audit audit(ignore);
  checkpoints::Checkpoint checkpoint = checkpoints::open_checkpoint(path, audit, mirror);
  checkpoints::name_as_model(checkpoint, audit);
  return checkpoint;
}

LoadedModel::LoadedModel(const checkpoints::Checkpoint& checkpoint, const LLMOptions& options, Device& device,
                         Stream stream)
    : decoder(load_decoder(checkpoint, options, device.facts, &device)),
      cache(device, stream, {page_size(decoder), most_pages(decoder, device, options), pages_in_state(decoder)},
            options.cache_limit.has_value()),
      context(std::min(options.context.value_or(decoder.config.context),
                       (cache.most_pages() - pages_for(decoder, 0)) * page_tokens)),
      runner(decoder, device, stream, most_listed(decoder, context)) {}

BatchScheduler LoadedModel::new_scheduler() {
  return {decoder.config.vocabulary, decoder.config.ropes[0].short_length, step_limits(decoder.facts->target), cache};
}

}  // namespace bitlathe::llm
