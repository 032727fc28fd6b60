#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "runtime/backends/sim/memory.hpp"

namespace bitlathe::sim {

// An mbarrier. A phase ends when enough threads have arrived and the bytes that they announced have landed.
class PhaseBarrier {
 public:
  // Its copies count as the work of a thread of their own, `copier`, whose time is the number of the phase.
  PhaseBarrier(std::int64_t arrivals, const Access& copier)
      : arrivals_(arrivals), missing_(arrivals), copier_(copier) {}

  void arrive(const Clock& known, std::int64_t bytes) {
    if (missing_ == 0) throw Fault{"race: more threads arrive at this barrier than its phase takes"};
    merge(gathered_, known);
    --missing_;
    bytes_ += bytes;
    end_phase_if_due();
  }

  void land(const Pending& copy) {
    copies_.push_back(copy);
    bytes_ -= copy.size;
    end_phase_if_due();
  }

  [[nodiscard]] bool has_ended(std::uint64_t parity) const { return copier_.time % 2 != parity % 2; }
  [[nodiscard]] const Access& copier() const { return copier_; }
  [[nodiscard]] const Clock& released() const { return released_; }

 private:
  void end_phase_if_due() {
    if (missing_ != 0 || bytes_ != 0) return;
    for (const Pending& copy : std::exchange(copies_, {})) copy.memory->finish_copy(copy.offset, copy.size, copier_);
    merge(gathered_, Clock(copier_.warp + 1));
    gathered_[copier_.warp] = ++copier_.time;
    released_ = gathered_;
    missing_ = arrivals_;
  }

  std::int64_t arrivals_;
  std::int64_t missing_;
  std::int64_t bytes_ = 0;
  Access copier_;
  std::vector<Pending> copies_;
  Clock gathered_;
  Clock released_;
};

}  // namespace bitlathe::sim
