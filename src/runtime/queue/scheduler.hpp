// Each device has a queue with a thread. A stream holds at most two slices, so that order is decided late.
#pragma once

#include "bitlathe/commands.hpp"
#include "runtime/queue/job.hpp"

namespace bitlathe::queue {

// It leaves `options.bind` to the caller.
std::shared_ptr<Job> submit(Engine& engine, std::shared_ptr<const Script> script, const SubmitOptions& options);

// Whether the job is done by then.
bool wait_until(const Job& job, Clock::time_point limit);

}  // namespace bitlathe::queue
