// Chooses the constants of a user's own kernel by timing them.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "jit/user_kernels.hpp"

namespace bitlathe {

using Candidates = std::vector<lang::Constants>;

// Each of `candidates` with each of `values` for one more constant, which changes fastest.
Candidates product(const Candidates& candidates, const std::string& name, const std::vector<lang::Constant>& values);

// Each candidate with the `given` constants in place of its own. None comes twice.
Candidates overridden(const Candidates& candidates, const lang::Constants& given);

// Threads may share one.
class Autotuner {
 public:
  Autotuner(std::shared_ptr<const UserKernel> tuned, Candidates choices);

  const std::shared_ptr<const UserKernel> kernel;
  const Candidates candidates;

  // Runs the fastest candidate that takes the arguments, and returns its constants together with the call's.
  const lang::Constants& run(const Call& call, Device& device) const;

 private:
  // Fastest first. All are kept, as the fastest may refuse another shape that rounds to the same powers of two.
  const Candidates& ranking(const Call& call, Device& device) const;

  mutable std::map<std::pair<const Device*, std::string>, Candidates> rankings_;
};

}  // namespace bitlathe
