// Continuous batching: which sequences get which rows in the next step. It runs nothing, and is for one thread at a
// time.
#pragma once

#include <deque>

#include "llm/kv_cache.hpp"
#include "llm/sequence.hpp"
#include "llm/step.hpp"

namespace bitlathe::llm {

// A step's content. It refers to nothing that a later call of the scheduler changes.
struct Batch {
  // A sequence's rows, and the outputs that they give.
  struct Chunk {
    std::shared_ptr<Sequence> sequence;
    std::int32_t first_row;
    std::int32_t rows;
    std::int32_t first_output;
    std::int32_t outputs;
  };

  // What penalties need to know of a sequence that starts or resumes.
  struct History {
    std::int32_t line;
    std::vector<std::int32_t> counts;
  };

  std::vector<Chunk> chunks;  // those of one row come first
  std::vector<TokenRow> rows;
  std::vector<std::int32_t> pages;
  std::vector<ChoiceSettings> settings;  // of each output
  std::vector<History> histories;
  CacheLayout cache;

  void clear();
};

class BatchScheduler {
 public:
  // A sequence that grows past `short_length` is computed again, with LongRoPE's second rotation.
  BatchScheduler(std::int64_t vocabulary, std::int64_t short_length, StepLimits limits, KvCache& cache);

  void add(std::shared_ptr<Sequence> sequence);

  // Fills the batch, which stays empty if there is nothing to do. It may be called before the last one's results are
  // in.
  void schedule(Batch& batch);
  void retire(const Batch& batch, std::span<const Choice> results);

  // Each frees its pages at once. Queued steps may still write to them, but so do they before any later one.
  void end(Sequence& sequence, FinishReason reason = FinishReason::none);
  void fail(Sequence& sequence, std::exception_ptr failure);

  [[nodiscard]] std::int64_t pages_in_use() const { return cache_->pages_in_use(); }
  [[nodiscard]] std::int64_t pauses() const { return pauses_; }

 private:
  void make_room();
  void pause_newest();
  void admit(Batch& batch);
  void add_chunk(Batch& batch, const std::shared_ptr<Sequence>& held, std::int64_t rows);
  void release(Sequence& sequence);
  void take_token(Sequence& sequence, const Choice& choice);

  std::int64_t vocabulary_;
  std::int64_t short_length_;
  StepLimits limits_;
  KvCache* cache_;
  std::deque<std::shared_ptr<Sequence>> waiting_;  // may hold some that have ended
  Sequences running_;                              // from the oldest; each has pages for all its tokens
  std::vector<std::int32_t> free_histories_;
  std::int64_t pauses_ = 0;
};

}  // namespace bitlathe::llm
