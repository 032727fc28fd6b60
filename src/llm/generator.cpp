#include "llm/generator.hpp"

#include <algorithm>

#include "base/support/cancellation.hpp"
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
  return std::min(room / page_size(model), (ceil_div(context, page_tokens) + 1) * StepLimits(target).sequences);
}

}  // namespace

checkpoints::Checkpoint open_model(const std::filesystem::path& path, const LLMOptions& options) {
  const checkpoints::Audit audit(options.ignore);
  checkpoints::Checkpoint checkpoint = checkpoints::open_checkpoint(path, audit);
  checkpoints::as_model(checkpoint, audit);
  return checkpoint;
}

Generator::Generator(const std::filesystem::path& path, const LLMOptions& options)
    : Generator(open_model(path, options), options) {}

Generator::Generator(const checkpoints::Checkpoint& checkpoint, const LLMOptions& options)
    : device_(options.device.empty() ? &best_device() : &device_named(options.device)),
      defaults_(checkpoint, checkpoints::Audit(options.ignore)),
      model_(load_decoder(checkpoint, options, device_->facts, device_)),
      stream_(device_->new_stream(false)),
      cache_(*device_, stream_.get(), page_size(model_), most_pages(model_, *device_, options)),
      context_(std::min(options.context.value_or(model_.config.context), cache_.most_pages() * page_tokens)),
      runner_(model_, *device_, stream_.get(), cache_.most_pages()),
      scheduler_(model_.config, StepLimits(device_->facts.target), cache_) {}

Generator::~Generator() try {
  if (process_.is_current()) device_->synchronize(stream_.get());
} catch (const Error& error) {
  log(error.what());
  return;
}

std::unique_lock<std::mutex> Generator::locked() {
  if (!process_.is_current()) throw system_error("this LLM was loaded before the process forked; load it in the child");
  return std::unique_lock(mutex_);
}

GeneratorCounters Generator::counters() {
  const std::unique_lock lock = locked();
  return {cache_.pages_in_use(), scheduler_.pauses()};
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
  const std::unique_lock lock = locked();
  for (const auto& sequence : sequences) scheduler_.add(sequence);
  return sequences;
}

void Generator::cancel(Sequence& sequence) {
  if (!process_.is_current()) return;
  const std::scoped_lock lock(mutex_);
  scheduler_.end(sequence);
  stepped_.notify_all();
}

// On a device with streams, the host stays a step ahead: it queues this batch, and then waits for the one before.
void Generator::step(std::unique_lock<std::mutex>& lock) {
  const Cancellation::Worker uninterrupted(nullptr);  // as the step is other callers' too
  const int slot = turn_;
  if (device_->has_streams()) turn_ = 1 - turn_;
  Batch& fresh = batches_.at(slot);
  Batch& awaited = batches_.at(turn_);
  try {
    scheduler_.schedule(fresh);
    lock.unlock();
    if (!fresh.chunks.empty()) runner_.start(fresh, slot);
    const std::span results = awaited.chunks.empty() ? std::span<const Choice>() : runner_.finish(turn_);
    lock.lock();
    scheduler_.retire(awaited, results);
  } catch (...) {
    if (!lock) lock.lock();
    for (const Batch& batch : batches_) {
      for (const Batch::Chunk& chunk : batch.chunks) scheduler_.fail(*chunk.sequence, std::current_exception());
    }
    fresh.clear();
  }
  awaited.clear();
}

std::vector<Completion> Generator::take(std::span<const std::shared_ptr<Sequence>> sequences, Until until) {
  const auto is_ready = [&] {
    if (until == Until::all_finish) return std::ranges::all_of(sequences, &Sequence::has_ended);
    return sequences.empty() || std::ranges::any_of(sequences, [](const auto& held) {
             return held->has_ended || !held->untaken.tokens.empty();
           });
  };
  std::unique_lock lock = locked();
  while (!is_ready()) {
    if (std::exchange(is_stepping_, true)) {
      stepped_.wait_for(lock, Cancellation::interval);
    } else {
      step(lock);
      is_stepping_ = false;
      stepped_.notify_all();
    }
    lock.unlock();
    check_cancelled();
    lock.lock();
  }
  for (const auto& sequence : sequences) {
    if (sequence->failure) std::rethrow_exception(sequence->failure);
  }
  std::vector<Completion> completions;
  for (const auto& sequence : sequences)
    completions.push_back(std::exchange(sequence->untaken, {{}, {}, sequence->untaken.finish_reason}));
  return completions;
}

Array Generator::logits(std::span<const Token> tokens) {
  const auto sequence = std::make_shared<Sequence>(sequence_for_logits(tokens, model_.config.vocabulary, context_));
  if (const std::unique_lock lock = locked()) scheduler_.add(sequence);
  try {
    take({&sequence, 1}, Until::all_finish);
  } catch (...) {
    cancel(*sequence);
    throw;
  }
  return sequence->logits;
}

}  // namespace bitlathe::llm
