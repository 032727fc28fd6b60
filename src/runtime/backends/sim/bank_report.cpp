#include "runtime/backends/sim/bank_report.hpp"

#include "base/support/environment.hpp"
#include "base/support/text.hpp"

namespace bitlathe::sim {

void BankReport::add(const Location& where, std::span<const std::int64_t> addresses, int access_size) {
  const BankTurns turns = bank_turns(addresses, access_size);
  BankTurns& total = turns_[{where.file, where.offset}];
  total.taken += turns.taken;
  total.least += turns.least;
}

void BankReport::write_to_log() const {
  for (const auto& [place, turns] : turns_) {
    if (turns.taken == turns.least) continue;
    log(Location{place.first, place.second}.annotate(
        text("bank conflicts: shared memory takes {} wavefronts here, and could take {}", turns.taken, turns.least)));
  }
}

}  // namespace bitlathe::sim
