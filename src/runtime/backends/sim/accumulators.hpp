// Follows the results of asynchronous products through a warp's registers and local arrays, until their wait.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "runtime/backends/sim/program.hpp"

namespace bitlathe::sim {

class Accumulators {
 public:
  explicit Accumulators(const Program& program) : kernel_(program.kernel), registers_(program.register_count) {}

  void restart();

  // Before each step of the kernel itself. `address` is the first operand's value. Throws a Fault if the step computes
  // with a result that is still in flight.
  void follow(const Step& step, ir::Bits address);

 private:
  using Count = std::int64_t;  // of the groups that must have ended before a value is there

  [[nodiscard]] Count needed_by(const Step& step, std::size_t operand) const;

  const ir::Kernel* kernel_;
  std::vector<Count> registers_;
  std::unordered_map<ir::Bits, Count> words_;  // of local arrays, by address
  Count committed_ = 0;
  Count started_ = 0;
  Count ended_ = 0;
};

}  // namespace bitlathe::sim
