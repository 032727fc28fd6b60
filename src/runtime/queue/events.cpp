#include <algorithm>

#include "base/support/error.hpp"
#include "runtime/queue/command_list.hpp"
#include "runtime/queue/scheduler.hpp"

namespace bitlathe {
namespace {

constexpr double longest_wait = 1e9;  // seconds, which the clock can still count

Clock::time_point end_or_now(const queue::Job& job) { return job.done ? job.ended : Clock::now(); }

}  // namespace

void Event::wait() const { static_cast<void>(wait_for(longest_wait)); }

bool Event::wait_for(double seconds) const {
  if (!(seconds >= 0)) throw value_error("the timeout is {} but must be 0 or more", seconds);
  const auto time = std::chrono::duration_cast<Clock::duration>(Seconds(std::min(seconds, longest_wait)));
  if (!queue::wait_until(*job_, Clock::now() + time)) return false;
  if (job_->failure) std::rethrow_exception(job_->failure);
  return true;
}

bool Event::done() const { return job_->done; }
double Event::elapsed_ms() const { return 1e3 * Seconds(end_or_now(*job_) - job_->submitted).count(); }
bool Event::missed_deadline() const { return end_or_now(*job_) > job_->promised; }

std::size_t Commands::size() const { return list_->size(); }

Event Commands::submit(const SubmitOptions& options) const {
  return Event(queue::submit(list_->engine, list_->script_for(options.bind), options));
}

}  // namespace bitlathe
