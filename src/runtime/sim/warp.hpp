#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <vector>

#include "runtime/sim/memory.hpp"
#include "runtime/sim/program.hpp"

namespace bitlathe::sim {

class Cluster;

// A pointer is the number of a tensor or tile within its space, above a signed offset in bytes.
inline constexpr int offset_bits = 48;
constexpr ir::Bits pointer_to(std::size_t memory) { return (ir::Bits{memory} * 2 + 1) << (offset_bits - 1); }
constexpr std::size_t memory_of(ir::Bits pointer) { return pointer >> offset_bits; }

// Up to 32 threads that step together, those outside a branch or a loop masked off.
class Warp {
 public:
  Warp(Cluster& cluster, int index);

  void restart();

  // Runs to the next operation that waits for other warps, and returns that. Null at the kernel's end.
  const ir::Op* run();

  // Orders all that the warp has done before all that it will do.
  void tick() { ++known[index_]; }

  [[nodiscard]] Access access(int lane) const;
  [[nodiscard]] int faulting_lane() const { return lane_; }
  ir::Bits* registers(int first) { return &registers_[static_cast<std::size_t>(first) * ir::warp_size]; }

  Clock known;

 private:
  using Mask = std::uint32_t;

  struct Frame {
    const Step* owner;
    const std::vector<Step>* steps;
    Mask mask;
    int region = 0;
    std::size_t next = 0;
    std::int64_t turns = 0;
  };

  struct Copy {
    Memory* memory;
    std::int64_t offset;
    int size;
    std::int64_t group;
  };

  template <typename Visit>
  void each_lane(const Visit& visit);
  [[nodiscard]] Mask where_true(int condition);
  void require_all(Mask wanted, std::string_view what) const;
  void enter(const Step& owner, int region, Mask mask);
  void leave();
  void count_on(const Step& loop, Mask mask);
  void call(const Step& step);
  void wait_for_copies(int pending);
  void compute(const Step& step);
  void bitcast(const Step& step);
  void transfer(const Step& step);
  void check_index(const Step& step);
  bool execute(const Step& step);

  Cluster* cluster_;
  const Program* program_;
  int index_;  // within the cluster
  int first_thread_;
  Mask live_;
  std::vector<ir::Bits> registers_;
  std::vector<std::vector<std::byte>> local_tiles_;  // each lane's copy after the other's
  std::vector<Frame> frames_;
  std::array<std::deque<Copy>, ir::warp_size> copies_;
  std::array<std::int64_t, ir::warp_size> groups_ = {};  // how many each lane has committed
  const Step* outer_call_ = nullptr;
  bool copying_ = false;
  const Location* where_ = nullptr;
  int lane_ = 0;
};

}  // namespace bitlathe::sim
