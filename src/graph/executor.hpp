// Runs programs on a device, in memory that they share.
#pragma once

#include "base/support/fork.hpp"
#include "graph/index_faults.hpp"
#include "graph/plans.hpp"
#include "graph/ports.hpp"

namespace bitlathe::graph {

// The steps of the plans that some runs took, with their sizes as they first were.
struct Report {
  int runs = 0;  // how often to time each step
  std::vector<Step> steps = {};
  std::vector<double> seconds = {};  // for each, the least of those; in a loop, added up
  std::int64_t arena_size = 0;
  std::map<const Plan*, std::size_t> firsts = {};
};

// Throws if the input is neither there nor on the device.
bool is_on_host(std::string_view name, const ArrayView& input, const Device& device);

// Of a call's results, if all its inputs are on the host or not.
inline RunOptions::Home home_for(bool is_on_host, const Device& device) {
  return is_on_host && device.facts.memory != "cpu" ? RunOptions::Home::host : RunOptions::Home::device;
}

// Hold its `mutex` for all but `settings`.
class Executor {
 public:
  explicit Executor(Settings given) : settings(std::move(given)) {}

  // May throw NeedsCut.
  std::vector<Array> run(Program& program, std::span<const Input> inputs, const RunOptions& options);

  // Makes the plan for arrays that have no data. Returns false if it would need that.
  bool prepare(Program& program, std::span<const Input> inputs);

  // For all runs that did not, and reports what they found.
  void wait();

  const Settings settings;
  Plans plans;
  ResultPool results;
  Report* report = nullptr;  // that runs add themselves to

 private:
  Plans::Match plan_for(Call& call, Stream stream);
  std::pair<Ports, Plans::Match> ports_and_plan(Program& program, std::span<const Input> inputs,
                                                const RunOptions& options);
  std::vector<Array> record(Program& program, std::span<const Input> inputs);
  std::byte* memory_of(std::int64_t size);
  void add_to_report(Plans::Entry& entry, const Binding& binding);

  bool may_specialize_ = true;  // as in Ports
  Buffer memory_;
  std::int64_t memory_size_ = 0;
  Workspace workspace_;
  Mark queued_;  // the end of the latest run, unless that has waited
  DeferredChecks checks_;

 public:
  ForkSafeMutex mutex{[this] { abandon(plans, results, report, memory_, memory_size_, workspace_, queued_, checks_); }};
};

}  // namespace bitlathe::graph
