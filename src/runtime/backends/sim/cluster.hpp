#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "runtime/backends/sim/bank_report.hpp"
#include "runtime/backends/sim/warp.hpp"
#include "runtime/executable.hpp"

namespace bitlathe::sim {

// The blocks that run at one time, and the barriers between their warps. One object serves each cluster of a launch in
// turn.
class Cluster {
 public:
  using BlockIndex = std::array<std::int64_t, 3>;

  Cluster(const Program& program, const BoundLaunch& launch);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster() = default;

  void run(const BlockIndex& first_block);

  [[nodiscard]] const Program& program() const { return *program_; }
  [[nodiscard]] int warps_per_block() const { return warps_per_block_; }
  [[nodiscard]] int number() const { return static_cast<int>(first_blocks_.size()) - 1; }
  [[nodiscard]] BlockIndex block_index(int warp) const { return block_index(number(), warp); }
  // `carrier` is the barrier at which the access counts, if it is a bulk copy's.
  Memory& memory(ir::Space space, std::size_t which, const Access& access, const PhaseBarrier* carrier = nullptr);
  PhaseBarrier& phase_barrier(ir::Bits pointer, std::int64_t arrivals = 0);  // giving `arrivals` sets it up

  std::optional<BankReport> banks;  // counting takes time, so it is done only if asked for
  Times proxy_fenced;               // the stores that the tensor cores can see
  // By address, what the threads that made atomic operations there knew at their last fences. All is `earlier`.
  std::map<const std::byte*, Clock> released;

 private:
  struct alignas(128) Line {
    std::array<std::byte, 128> bytes;
  };

  // Where a warp stands.
  struct State {
    const ir::Op* waits_at = nullptr;
    bool ended = false;
    std::size_t arrivals = 0;  // at the cluster's barrier
    std::size_t waits = 0;
  };

  [[nodiscard]] BlockIndex block_index(int cluster, int warp) const;
  [[nodiscard]] Error report(const Fault& fault, const Access& access) const;
  void advance(int warp);
  bool release_barrier(int rank);
  bool release_wait(int warp);
  void check_ending() const;

  const Program* program_;
  int warps_per_block_;
  std::vector<BlockIndex> first_blocks_;
  std::vector<Memory> tensors_;
  std::vector<std::vector<Line>> shared_lines_;
  std::vector<Memory> shared_;  // [rank][tile]
  std::vector<Warp> warps_;
  std::vector<State> states_;
  std::vector<Clock> phases_;  // of the cluster's barrier, which does not wait for warps that have ended
  std::map<ir::Bits, PhaseBarrier> phase_barriers_;
  std::vector<std::map<int, Access>> visits_;  // [rank][warp]: the last access to that block by another block's warp
};

}  // namespace bitlathe::sim
