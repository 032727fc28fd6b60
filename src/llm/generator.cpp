#include "llm/generator.hpp"

#include <algorithm>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "llm/speculation/drafter.hpp"

namespace bitlathe::llm {
namespace {

constexpr std::uint64_t seed_stride = 0x9E3779B97F4A7C15 >> 1;  // so that batches with nearby seeds share none

StepQueue queue_of(LoadedModel& model, Device& device, Stream stream, const LLMOptions& options) {
  return {std::bind_front(&StepRunner::start, &model.runner), std::bind_front(&StepRunner::finish, &model.runner),
          device.has_streams() && !options.draft,
          options.draft ? new_drafter(model.decoder, options, device, stream) : nullptr};
}

}  // namespace

Device& chosen_device(std::string_view name) {
  if (!name.empty()) return device_named(name);
  for (const char* card : {"cuda", "hip"}) try {
      return device_named(card);
    } catch (const Error& error) {
      log(error.what());
    }
  return device_named("cpu");
}

Generator::Generator(const checkpoints::Checkpoint& checkpoint, const LLMOptions& options)
    : device_(&chosen_device(options.device)),
      defaults_(checkpoint, checkpoints::Audit(options.ignore)),
      stream_(device_->new_stream(false)),
      model_(checkpoint, options, *device_, stream_.get()),
      loop_(model_.new_scheduler(), queue_of(model_, *device_, stream_.get(), options)) {}

// A step may still be running for a sequence that has ended.
Generator::~Generator() {
  try {
    device_->synchronize(stream_.get());
  } catch (const Error& error) {
    log(error.what());
  }
}

Sequences Generator::submit(std::span<const std::vector<Token>> prompts, const GenerateOptions& options,
                            bool are_constrained) {
  new_sequence(std::array{0}, options, defaults_, model().config.vocabulary, 2);  // no prompt is to blame for these
  Sequences sequences;
  std::map<std::vector<Token>, std::uint64_t> repeats;
  for (const std::vector<Token>& prompt : prompts) try {
      Sequence sequence = new_sequence(prompt, options, defaults_, model().config.vocabulary, context());
      sequence.is_constrained = are_constrained;
      if (options.seed) sequence.settings.seed += repeats[prompt]++ * seed_stride;
      sequences.push_back(std::make_shared<Sequence>(std::move(sequence)));
    } catch (const Error& error) {
      if (prompts.size() == 1) throw;
      throw Error(error.kind(), text("request {}: {}", sequences.size(), error.what()));
    }
  loop_.add(sequences);
  return sequences;
}

Array Generator::logits(std::span<const Token> tokens) {
  const auto sequence = std::make_shared<Sequence>(sequence_for_logits(tokens, model().config.vocabulary, context()));
  loop_.add({&sequence, 1});
  try {
    loop_.take({&sequence, 1}, Until::all_finish);
  } catch (...) {
    loop_.cancel(*sequence);
    throw;
  }
  return sequence->logits;
}

std::shared_ptr<Generator> new_generator(const checkpoints::Checkpoint& checkpoint, const LLMOptions& options) {
  return {new Generator(checkpoint, options), [process = Process()](Generator* generator) {
            if (process.is_current()) delete generator;
          }};
}

}  // namespace bitlathe::llm
