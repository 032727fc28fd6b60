#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "runtime/backends/sim/accumulators.hpp"
#include "runtime/backends/sim/memory.hpp"
#include "runtime/backends/sim/phase_barrier.hpp"
#include "runtime/backends/sim/program.hpp"

namespace bitlathe::sim {

class BankReport;
class Cluster;

// A pointer is the number of a tensor or tile within its space, above a signed offset in bytes.
inline constexpr int offset_bits = 48;
constexpr ir::Bits pointer_to(std::size_t memory) { return (ir::Bits{memory} * 2 + 1) << (offset_bits - 1); }
constexpr std::size_t memory_of(ir::Bits pointer) { return pointer >> offset_bits; }

inline int register_count(ir::Type type) { return type.is_pointer() ? 1 : type.lanes; }

// Up to 64 threads that step together, those outside a branch or a loop masked off.
class Warp {
 public:
  Warp(Cluster& cluster, int index);

  void restart();

  // Runs to the next operation that waits for other warps, and returns that. Null at the kernel's end.
  const ir::Op* run();

  // Whether the phase that the warp is waiting for has ended.
  [[nodiscard]] bool may_pass();

  // Orders all that the warp has done before all that it will do.
  void tick() { ++known[index_]; }

  [[nodiscard]] Access access(int lane) const;
  [[nodiscard]] int faulting_lane() const { return lane_; }
  ir::Bits* registers(int first) { return &registers_[static_cast<std::size_t>(first) * width_]; }

  Clock known;

 private:
  using Mask = std::uint64_t;

  struct Frame {
    const Step* owner;
    const std::vector<Step>* steps;
    Mask mask;
    int region = 0;
    std::size_t next = 0;
    std::int64_t turns = 0;
  };

  // Asynchronous operations that a lane commits and waits for in groups.
  struct Queue {
    std::deque<Pending> pending;
    std::int64_t committed = 0;
  };

  // The first operand of a product, which the tensor cores read from registers until the wait for its group.
  struct LentOperand {
    std::vector<ir::Bits> values;
    std::int64_t group;
  };

  template <typename Visit>
  void each_lane(const Visit& visit) {
    for (Mask rest = frames_.back().mask; rest != 0; rest &= rest - 1) visit(lane_ = std::countr_zero(rest));
  }
  [[nodiscard]] static Mask first_lanes(int count) { return ~Mask{0} >> (64 - count); }
  void copy_registers(const ir::Bits* from, ir::Type type, ir::Bits* to) const {
    std::copy_n(from, register_count(type) * width_, to);
  }
  // Between one thread's registers and the bytes of its vector.
  void to_bytes(const ir::Bits* thread, ir::Type type, std::byte* bytes) const;
  void from_bytes(const std::byte* bytes, ir::Type type, ir::Bits* thread) const;

  [[nodiscard]] Mask where_true(int condition);
  void require_all(Mask wanted, std::string_view what) const;
  void enter(const Step& owner, int region, Mask mask);
  void leave();
  void count_on(const Step& loop, Mask mask);
  bool call(const Step& step);
  void apply_effect(const Step& step, int lane);
  void lend_operand(const Step& step);
  PhaseBarrier* carrier(int lane);  // of the bulk copy that is being made, if any
  void note_pending(int lane, bool stores, Pending bytes);
  void compute(const Step& step);
  void bitcast(const Step& step);
  void transfer(const Step& step);
  void count_bank_turns(const Step& step, BankReport& report);
  void check_index(const Step& step);
  void atomic(const Step& step);
  void fence();
  void report(const Step& step);
  bool execute(const Step& step);

  Cluster* cluster_;
  const Program* program_;
  int index_;  // within the cluster
  int width_;
  int first_thread_;
  Mask live_;
  std::vector<ir::Bits> registers_;
  std::vector<std::vector<std::byte>> local_tiles_;  // each lane's copy after the other's
  std::vector<Frame> frames_;
  std::vector<Queue> copies_;
  std::vector<Queue> mma_reads_;
  std::map<const Step*, LentOperand> lent_;
  Accumulators accumulators_;
  Clock fenced_;    // what it knew at its last fence, all as `earlier`
  Clock observed_;  // what its atomic operations have met, which its next fence acquires
  const Step* outer_call_ = nullptr;
  const Step* asynchronous_call_ = nullptr;
  ir::Effect asynchronous_effect_ = ir::Effect::none;
  const Location* where_ = nullptr;
  int lane_ = 0;
};

}  // namespace bitlathe::sim
