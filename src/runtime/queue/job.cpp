#include "runtime/queue/job.hpp"

#include <algorithm>
#include <tuple>

namespace bitlathe::queue {
namespace {

constexpr double owed_fraction = 1.0 / 9;
constexpr double safety_factor = 2;  // estimates are rough

constexpr std::chrono::milliseconds shortest_turn{1};

const Slice& slice_due(const Job& job) { return job.script->slices[job.next]; }

// A slice that can be paused gets what it is owed in short turns.
double turn_of(const Job& job) {
  const Slice& slice = slice_due(job);
  return slice.may_pause ? std::min(slice.seconds, Seconds(shortest_turn).count()) : slice.seconds;
}

}  // namespace

bool Job::hurry(int least_priority, Clock::time_point latest) {
  bool has_risen = false;
  for (std::vector<Job*> waited_for{this}; !waited_for.empty();) {
    Job& job = *waited_for.back();
    waited_for.pop_back();
    if (job.done || (job.priority >= least_priority && job.deadline <= latest)) continue;
    has_risen = true;
    job.priority = std::max(job.priority, least_priority);
    job.deadline = std::min(job.deadline, latest);
    for (const auto* earlier : {&job.needs, &job.follows})
      std::ranges::transform(*earlier, std::back_inserter(waited_for), [](const auto& one) { return one.get(); });
  }
  return has_risen;
}

Ranking::Ranking(Clock::time_point now, double backlog)
    : now_(now), horizon_(now + std::chrono::duration_cast<Clock::duration>(Seconds(safety_factor * backlog))) {}

bool Ranking::outranks(const Job& a, const Job& b) const {
  const auto rank = [&](const Job& job) {
    return std::tuple(std::min(job.deadline, horizon_), -std::int64_t{job.priority}, job.deadline);
  };
  return rank(a) < rank(b);
}

Job& Ranking::choose(std::span<Job* const> ready) const {
  if (ready[0]->owed >= turn_of(*ready[0]) || now_ < ready[0]->turn_ends) return *ready[0];
  return **std::ranges::min_element(ready, [&](const Job* a, const Job* b) { return outranks(*a, *b); });
}

void charge(std::span<Job* const> ready, Job& chosen, Clock::time_point now) {
  if (&chosen != ready[0]) {
    if (!chosen.running) ready[0]->owed += owed_fraction * slice_due(chosen).seconds;
  } else if (chosen.owed >= turn_of(chosen) && now >= chosen.turn_ends) {
    chosen.owed -= turn_of(chosen);
    chosen.turn_ends = now + shortest_turn;
  }
}

}  // namespace bitlathe::queue
