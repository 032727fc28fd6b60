// The engine has no thread of its own. Of the callers that wait for tokens, one at a time runs the steps for all.
#pragma once

#include <array>
#include <condition_variable>
#include <mutex>

#include "base/support/fork.hpp"
#include "llm/scheduler.hpp"

namespace bitlathe::llm {

// What runs batches. One thread at a time calls it.
struct StepQueue {
  std::function<void(const Batch& batch, int slot)> start;
  std::function<std::span<const Choice>(int slot)> finish;  // waits for it
  bool is_asynchronous;                                     // then two steps may be under way, one in each slot

  // Gives sequences their drafts, beside so many that run. It needs their latest tokens, so steps must not overlap.
  std::function<void(std::span<const DraftRequest> requests, std::int64_t running)> draft = {};
};

enum class Until : std::uint8_t { any_token, all_finish, one_step, now };

// Any thread may call it.
class StepLoop {
 public:
  StepLoop(BatchScheduler scheduler, StepQueue queue) : scheduler_(std::move(scheduler)), queue_(std::move(queue)) {}

  void add(std::span<const std::shared_ptr<Sequence>> sequences);

  // Waits, and gives what has come of each since the last call. Throws if one has failed.
  std::vector<Completion> take(std::span<const std::shared_ptr<Sequence>> sequences, Until until);

  void cancel(Sequence& sequence);
  void allow(const std::shared_ptr<Sequence>& sequence, std::span<const std::uint8_t> tokens);
  SchedulerCounters counters();

 private:
  std::unique_lock<std::mutex> locked();
  void step(std::unique_lock<std::mutex>& lock);

  Process process_;
  std::mutex mutex_;  // guards the scheduler, the cache's pages and the sequences
  std::condition_variable stepped_;
  BatchScheduler scheduler_;
  std::int64_t steps_ = 0;
  bool is_stepping_ = false;  // the thread that set it has all that follows

  StepQueue queue_;
  std::array<Batch, 2> batches_;
  int turn_ = 0;
};

}  // namespace bitlathe::llm
