#include "runtime/queue/job.hpp"

#include <algorithm>
#include <tuple>

namespace bitlathe::queue {
namespace {

constexpr double owed_share = 1.0 / 9;
constexpr double safety_factor = 2;  // estimates are rough

double turn_of(const Job& job) { return job.script->slices[job.next].seconds; }

}  // namespace

void Job::hurry(int least_priority, Clock::time_point latest) {
  for (std::vector<Job*> waited_for{this}; !waited_for.empty();) {
    Job& job = *waited_for.back();
    waited_for.pop_back();
    if (job.done || (job.priority >= least_priority && job.deadline <= latest)) continue;
    job.priority = std::max(job.priority, least_priority);
    job.deadline = std::min(job.deadline, latest);
    for (const auto* earlier : {&job.needs, &job.follows})
      std::ranges::transform(*earlier, std::back_inserter(waited_for), [](const auto& one) { return one.get(); });
  }
}

Ranking::Ranking(Clock::time_point now, double backlog)
    : horizon_(now + std::chrono::duration_cast<Clock::duration>(Seconds(safety_factor * backlog))) {}

bool Ranking::outranks(const Job& a, const Job& b) const {
  const auto rank = [&](const Job& job) {
    return std::tuple(std::min(job.deadline, horizon_), -std::int64_t{job.priority}, job.deadline);
  };
  return rank(a) < rank(b);
}

Job& Ranking::choose(std::span<Job* const> ready) const {
  if (ready[0]->owed >= turn_of(*ready[0])) return *ready[0];
  return **std::ranges::min_element(ready, [&](const Job* a, const Job* b) { return outranks(*a, *b); });
}

void charge(std::span<Job* const> ready, Job& chosen) {
  if (&chosen != ready[0]) {
    ready[0]->owed += owed_share * turn_of(chosen);
  } else if (chosen.owed >= turn_of(chosen)) {
    chosen.owed -= turn_of(chosen);
  }
}

}  // namespace bitlathe::queue
