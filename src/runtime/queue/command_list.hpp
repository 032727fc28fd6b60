#pragma once

#include <list>

#include "base/support/fork.hpp"
#include "bitlathe/commands.hpp"
#include "runtime/queue/script.hpp"

namespace bitlathe::queue {

// What was recorded, and its scripts for the arrays that it was last bound to. Threads may share one.
class CommandList {
 public:
  CommandList(Engine& given_engine, std::vector<Dispatch> dispatches);

  Engine& engine;

  [[nodiscard]] std::size_t size() const { return dispatches_.size(); }
  [[nodiscard]] bool writes(const ArrayView& array) const { return as_recorded_->footprint.writes(array); }
  [[nodiscard]] std::shared_ptr<const Script> as_recorded() const { return as_recorded_; }
  std::shared_ptr<const Script> script_for(std::span<const Binding> bindings);

 private:
  std::vector<Dispatch> dispatches_;
  std::shared_ptr<const Script> as_recorded_;
  std::list<std::pair<std::vector<std::uintptr_t>, std::shared_ptr<const Script>>> rebound_;  // the latest first
  ForkSafeMutex mutex_{[this] { abandon(rebound_); }};
};

}  // namespace bitlathe::queue
