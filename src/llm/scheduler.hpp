// Continuous batching: which sequences get which rows in the next step. It runs nothing, and is for one thread at a
// time.
#pragma once

#include <map>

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

  // For a sequence with penalties that starts or resumes, and for a constrained one.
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

struct SchedulerCounters {
  std::int64_t pages_in_use = 0;
  std::int64_t pauses = 0;
  std::int64_t drafted_tokens = 0;
  std::int64_t accepted_tokens = 0;
};

// A sequence that is about to decode. Its other fields may change while the drafter works.
struct DraftRequest {
  std::shared_ptr<Sequence> sequence;  // for its tokens, its arrival and its draft
  ChoiceSettings settings;
  std::int64_t most_tokens;
};

// A higher priority goes first, and then the older. So that none starves, the oldest of all is started first and paused
// last, and its prompt goes first in every tenth step.
class BatchScheduler {
 public:
  // A sequence that grows past `short_length` is computed again, with LongRoPE's second rotation.
  BatchScheduler(std::int64_t vocabulary, std::int64_t short_length, StepLimits limits, KvCache& cache);

  void add(const std::shared_ptr<Sequence>& sequence);
  void allow(const std::shared_ptr<Sequence>& sequence, std::span<const std::uint8_t> tokens);

  // Fills the batch, which stays empty if there is nothing to do. Without drafts, it may be called before the last
  // one's results are in.
  void schedule(Batch& batch);
  void retire(const Batch& batch, std::span<const Choice> results);

  [[nodiscard]] std::vector<DraftRequest> draft_requests() const;
  [[nodiscard]] std::int64_t running() const { return std::ssize(running_); }

  // Each frees its pages at once. Queued steps may still write to them, but so do they before any later one.
  void end(Sequence& sequence, FinishReason reason = FinishReason::none);
  void fail(Sequence& sequence, std::exception_ptr failure);

  // After a step has failed, no page can be trusted.
  void recompute_all();

  [[nodiscard]] SchedulerCounters counters() const;

 private:
  using Rank = std::pair<std::int64_t, std::int64_t>;  // the least goes first
  static Rank rank_of(const Sequence& sequence) { return {-std::int64_t{sequence.priority}, sequence.arrival}; }

  [[nodiscard]] bool is_oldest(const Sequence& sequence) const;
  [[nodiscard]] std::shared_ptr<Sequence> next_to_pause() const;
  [[nodiscard]] std::int64_t backlog_before(const Sequence& sequence) const;

  void index(Sequence& sequence);
  void drop_pages(Sequence& sequence);
  void reuse_prefix(Sequence& sequence);
  void stop_running(Sequence& sequence);
  void pause(const std::shared_ptr<Sequence>& sequence);
  void make_room();
  bool try_to_start(const std::shared_ptr<Sequence>& held);
  void admit();
  void add_history(Batch& batch, Sequence& sequence);
  void add_chunk(Batch& batch, const std::shared_ptr<Sequence>& held, std::int64_t rows);
  void add_chunks(Batch& batch);
  void take_token(Sequence& sequence, const Choice& choice);
  void take_tokens(Sequence& sequence, std::span<const Choice> choices);

  std::int64_t vocabulary_;
  std::int64_t short_length_;
  StepLimits limits_;
  KvCache* cache_;
  std::map<std::int64_t, std::shared_ptr<Sequence>> unfinished_;  // by arrival
  std::map<Rank, std::shared_ptr<Sequence>> waiting_;             // but not for their callers
  Sequences running_;                                             // by rank; each has pages for all its tokens
  std::vector<std::int32_t> free_histories_;
  std::int64_t arrivals_ = 0;
  std::int64_t steps_ = 0;
  SchedulerCounters counters_;
};

}  // namespace bitlathe::llm
