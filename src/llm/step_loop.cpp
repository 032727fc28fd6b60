#include "llm/step_loop.hpp"

#include <algorithm>

#include "base/support/cancellation.hpp"
#include "base/support/error.hpp"

namespace bitlathe::llm {

std::unique_lock<std::mutex> StepLoop::locked() {
  if (!process_.is_current()) throw system_error("this LLM was loaded before the process forked; load it in the child");
  return std::unique_lock(mutex_);
}

SchedulerCounters StepLoop::counters() {
  const std::unique_lock lock = locked();
  return scheduler_.counters();
}

void StepLoop::allow(const std::shared_ptr<Sequence>& sequence, std::span<const std::uint8_t> tokens) {
  const std::unique_lock lock = locked();
  scheduler_.allow(sequence, tokens);
}

void StepLoop::add(std::span<const std::shared_ptr<Sequence>> sequences) {
  const std::unique_lock lock = locked();
  for (const auto& sequence : sequences) scheduler_.add(sequence);
}

void StepLoop::cancel(Sequence& sequence) {
  if (!process_.is_current()) return;
  const std::scoped_lock lock(mutex_);
  scheduler_.end(sequence);
  stepped_.notify_all();
}

// Where it can, the host stays a step ahead: it queues this batch, and then waits for the one before.
void StepLoop::step(std::unique_lock<std::mutex>& lock) {
  const Cancellation::Worker uninterrupted(nullptr);  // as the step is other callers' too
  const int slot = turn_;
  if (queue_.is_asynchronous) turn_ = 1 - turn_;
  Batch& fresh = batches_.at(slot);
  Batch& awaited = batches_.at(turn_);
  try {
    if (queue_.draft) {
      const auto [requests, running] = std::pair(scheduler_.draft_requests(), scheduler_.running());
      lock.unlock();
      queue_.draft(requests, running);
      lock.lock();
    }
    scheduler_.schedule(fresh);
    lock.unlock();
    if (!fresh.chunks.empty()) queue_.start(fresh, slot);
    const std::span results = awaited.chunks.empty() ? std::span<const Choice>() : queue_.finish(turn_);
    lock.lock();
    scheduler_.retire(awaited, results);
  } catch (...) {
    if (!lock) lock.lock();
    for (const Batch& batch : batches_) {
      for (const Batch::Chunk& chunk : batch.chunks) scheduler_.fail(*chunk.sequence, std::current_exception());
    }
    scheduler_.recompute_all();
    fresh.clear();
  }
  awaited.clear();
}

std::vector<Completion> StepLoop::take(std::span<const std::shared_ptr<Sequence>> sequences, Until until) {
  std::unique_lock lock = locked();
  const auto is_ready = [&, first_step = steps_] {
    if (until == Until::now || (until == Until::one_step && steps_ > first_step)) return true;
    if (until == Until::all_finish) return std::ranges::all_of(sequences, &Sequence::has_ended);
    return sequences.empty() || std::ranges::any_of(sequences, [](const auto& held) {
             return held->has_ended || !held->untaken.tokens.empty();
           });
  };
  while (!is_ready()) {
    if (std::exchange(is_stepping_, true)) {
      stepped_.wait_for(lock, Cancellation::interval);
    } else {
      step(lock);
      ++steps_;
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
  for (const auto& sequence : sequences) {
    Completion& untaken = sequence->untaken;
    completions.push_back(std::exchange(untaken, {{}, {}, untaken.finish_reason, untaken.cached_tokens}));
  }
  return completions;
}

}  // namespace bitlathe::llm
