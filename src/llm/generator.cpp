#include "llm/generator.hpp"

#include <algorithm>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "checkpoints/model.hpp"

namespace bitlathe::llm {
namespace {

Device& best_device() {
  for (const char* name : {"cuda", "hip"}) try {
      return device_named(name);
    } catch (const Error& error) {
      log(error.what());
    }
  return device_named("cpu");
}

// A card keeps a tenth free for graphs, workspaces and other programs. A host keeps half.
std::int64_t most_pages(const Decoder& model, Device& device, const LLMOptions& options) {
  const Target& target = device.facts.target;
  const std::int64_t context = options.context.value_or(model.config.context);
  if (context < 1 || context > model.config.context)
    throw value_error("context is {}, but for this model it must be from 1 to {}", context, model.config.context);
  const std::int64_t free = device.free_memory() - StepArrays(model, largest_step(target), nullptr).size;
  const std::int64_t room = std::min(options.cache_limit.value_or(free),
                                     free / 10 * (device.facts.memory == "cpu" && !options.cache_limit ? 5 : 9));
  const std::int64_t needed = ceil_div(options.context.value_or(1), page_tokens) * page_size(model);
  if (needed > room) {
    throw system_error(
        "a context of {} tokens needs {:.3f} GB of cache, but {:.3f} GB are {}; choose a shorter context, or {}",
        options.context.value_or(page_tokens), static_cast<double>(needed) / 1e9,
        std::max(static_cast<double>(room), 0.0) / 1e9,
        room == options.cache_limit ? "allowed" : text("left on {} beside the weights", device.facts.name),
        room == options.cache_limit ? "a higher cache_limit" : "a smaller model");
  }
  return std::min(room / page_size(model), (ceil_div(context, page_tokens) + 1) * step_limits(target).sequences);
}

}  // namespace

checkpoints::Checkpoint open_model(const std::filesystem::path& path, const std::vector<std::string>& ignore,
                                   const std::shared_ptr<checkpoints::Mirror>& mirror) {
  const checkpoints::Audit audit(ignore);
  checkpoints::Checkpoint checkpoint = checkpoints::open_checkpoint(path, audit, mirror);
  checkpoints::as_model(checkpoint, audit);
  return checkpoint;
}

Generator::Generator(const checkpoints::Checkpoint& checkpoint, const LLMOptions& options)
    : device_(options.device.empty() ? &best_device() : &device_named(options.device)),
      defaults_(checkpoint, checkpoints::Audit(options.ignore)),
      model_(load_decoder(checkpoint, options, device_->facts, device_)),
      stream_(device_->new_stream(false)),
      cache_(*device_, stream_.get(), page_size(model_), most_pages(model_, *device_, options)),
      context_(std::min(options.context.value_or(model_.config.context), cache_.most_pages() * page_tokens)),
      runner_(model_, *device_, stream_.get(), cache_.most_pages()),
      loop_({model_.config.vocabulary, model_.config.ropes[0].short_length, step_limits(device_->facts.target), cache_},
            {std::bind_front(&StepRunner::start, &runner_), std::bind_front(&StepRunner::finish, &runner_),
             device_->has_streams()}) {}

// A step may still be running for a sequence that has ended.
Generator::~Generator() {
  try {
    if (loop_.is_in_its_process()) device_->synchronize(stream_.get());
  } catch (const Error& error) {
    log(error.what());
  }
}

Sequences Generator::submit(std::span<const std::vector<Token>> prompts, const GenerateOptions& options) {
  Sequences sequences;
  std::map<std::vector<Token>, std::uint64_t> repeats;
  for (const std::vector<Token>& prompt : prompts) try {
      Sequence sequence = new_sequence(prompt, options, defaults_, model_.config.vocabulary, context_);
      if (options.seed) sequence.settings.seed += repeats[prompt]++;
      sequences.push_back(std::make_shared<Sequence>(std::move(sequence)));
    } catch (const Error& error) {
      if (prompts.size() == 1) throw;
      throw Error(error.kind(), text("request {}: {}", sequences.size(), error.what()));
    }
  loop_.add(sequences);
  return sequences;
}

Array Generator::logits(std::span<const Token> tokens) {
  const auto sequence = std::make_shared<Sequence>(sequence_for_logits(tokens, model_.config.vocabulary, context_));
  loop_.add({&sequence, 1});
  try {
    loop_.take({&sequence, 1}, Until::all_finish);
  } catch (...) {
    loop_.cancel(*sequence);
    throw;
  }
  return sequence->logits;
}

}  // namespace bitlathe::llm
