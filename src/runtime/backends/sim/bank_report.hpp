// Where a launch lost time to bank conflicts.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <utility>

#include "base/layout/banks.hpp"
#include "base/support/source.hpp"

namespace bitlathe::sim {

class BankReport {
 public:
  // One access of a warp to shared memory, as `bank_turns` takes it.
  void add(const Location& where, std::span<const std::int64_t> addresses, int access_size);

  // Each place in the source that has conflicts.
  void write_to_log() const;

 private:
  std::map<std::pair<std::shared_ptr<const SourceFile>, int>, BankTurns> turns_;
};

}  // namespace bitlathe::sim
