// The engine. It has no thread of its own: of the callers that wait for tokens, one at a time runs the steps for all.
#pragma once

#include <condition_variable>
#include <mutex>

#include "base/support/fork.hpp"
#include "llm/runner.hpp"

namespace bitlathe::llm {

enum class Until : std::uint8_t { any_token, all_finish };

struct GeneratorCounters {
  std::int64_t pages_in_use;
  std::int64_t pauses;
};

class Generator {
 public:
  Generator(const std::filesystem::path& path, const LLMOptions& options);
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;
  ~Generator();

  [[nodiscard]] const Decoder& model() const { return model_; }
  [[nodiscard]] std::int64_t context() const { return context_; }
  GeneratorCounters counters();

  // All are checked before any is queued.
  Sequences submit(std::span<const std::vector<Token>> prompts, const GenerateOptions& options);

  // Waits, and gives what has come of each since the last call. Throws if one has failed.
  std::vector<Completion> take(std::span<const std::shared_ptr<Sequence>> sequences, Until until);

  void cancel(Sequence& sequence);

  Array logits(std::span<const Token> tokens);

 private:
  Generator(const checkpoints::Checkpoint& checkpoint, const LLMOptions& options);

  std::unique_lock<std::mutex> locked();
  void step(std::unique_lock<std::mutex>& lock);

  Device* device_;
  GenerationDefaults defaults_;
  Decoder model_;
  Buffer stream_;
  KvCache cache_;
  std::int64_t context_;
  StepRunner runner_;
  Process process_;

  std::mutex mutex_;  // guards the scheduler, the cache's pages and the sequences
  std::condition_variable stepped_;
  BatchScheduler scheduler_;
  bool is_stepping_ = false;  // the thread that set it has the runner and the rest

  std::array<Batch, 2> batches_;  // one may be on the device while the next is made
  int turn_ = 0;
};

// Reads a model's checkpoint, and puts it in transformers' form.
checkpoints::Checkpoint open_model(const std::filesystem::path& path, const LLMOptions& options);

}  // namespace bitlathe::llm
