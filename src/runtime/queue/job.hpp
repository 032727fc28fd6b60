// One submission of a list, and the rules for which goes next.
#pragma once

#include <atomic>
#include <exception>

#include "base/support/fork.hpp"
#include "runtime/queue/script.hpp"

namespace bitlathe::queue {

// The scheduler's lock guards one until it is done.
struct Job {
  static constexpr Clock::time_point never = Clock::time_point::max();

  Engine* engine = nullptr;
  std::shared_ptr<const Script> script;
  Clock::time_point submitted = Clock::now();
  Clock::time_point promised = never;
  Process process;

  // Its own, or those of a job that waits for it.
  int priority = 0;
  Clock::time_point deadline = never;

  std::vector<std::shared_ptr<Job>> needs;    // whose failure is its own
  std::vector<std::shared_ptr<Job>> follows;  // whose memory it shares
  Mark inputs;                                // on the submitter's stream

  std::size_t next = 0;         // slice
  double left = 0;              // seconds of the slices from there
  double owed = 0;              // seconds that it may run ahead of its rank
  Clock::time_point turn_ends;  // until then it does so
  bool running = false;         // a thread is inside one of its slices
  int flights = 0;              // slices that are queued on a stream
  Mark last;                    // the end of the latest of them,
  Stream stream = {};           // and where

  std::exception_ptr failure;
  Clock::time_point ended;
  std::atomic<bool> done = false;

  // Raises its rank, and that of all that it waits for. False if it had that rank already.
  bool hurry(int least_priority, Clock::time_point latest);
};

// Orders the jobs of one device at one moment.
class Ranking {
 public:
  // `backlog` is the seconds that all of them have left.
  Ranking(Clock::time_point now, double backlog);

  [[nodiscard]] bool outranks(const Job& a, const Job& b) const;

  // Of jobs that could go on, oldest first. There must be one.
  [[nodiscard]] Job& choose(std::span<Job* const> ready) const;

 private:
  Clock::time_point now_;
  Clock::time_point horizon_;  // a deadline before this is at risk
};

// Notes that `chosen` gets the device for a slice. So the oldest job has a tenth of the time, whatever its rank.
void charge(std::span<Job* const> ready, Job& chosen, Clock::time_point now);

}  // namespace bitlathe::queue
