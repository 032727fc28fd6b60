#include <algorithm>
#include <map>

#include "compiler/passes/insertions.hpp"
#include "compiler/passes/passes.hpp"
#include "compiler/passes/uses.hpp"

namespace bitlathe::passes {
namespace {

using ir::Op;
using ir::OpCode;

// How each memory has been used since the last barrier.
using Pending = std::map<ir::Value, unsigned>;
enum Use : std::uint8_t { thread_read = 1, thread_write = 2, tile_read = 4, tile_write = 8 };

void add(Pending& into, const Pending& other) {
  for (const auto& [memory, uses] : other) into[memory] |= uses;
}

// Between two accesses of the lower level, the order is the kernel's own business.
bool conflict(const Pending& earlier, const Pending& later) {
  const auto one_way = [](unsigned a, unsigned b) {
    return ((a & tile_write) != 0 && b != 0) || ((a & tile_read) != 0 && (b & thread_write) != 0);
  };
  return std::ranges::any_of(later, [&](const auto& entry) {
    const auto found = earlier.find(entry.first);
    return found != earlier.end() && (one_way(found->second, entry.second) || one_way(entry.second, found->second));
  });
}

class Placer {
 public:
  explicit Placer(ir::Kernel& kernel) : kernel_(&kernel), uses_(kernel), insertions_(kernel) {}

  void run() {
    place(kernel_->body, {});
    insertions_.apply();
  }

 private:
  // Producer warps have barriers of their own.
  void gather(const Op& op, bool on_tiles, Pending& pending) const {
    if (const ir::Tile* staged = staged_by(*kernel_, op); staged != nullptr && staged->has_producer) return;
    on_tiles |= is_on_tiles(op.code);
    for (const auto& [memory, writes] : uses_.touches(op)) {
      if (kernel_->type(memory).space <= ir::Space::shared)
        pending[memory] |= (writes ? thread_write : thread_read) * (on_tiles ? tile_read : 1);
    }
    for (const ir::Region& region : op.regions) {
      for (const Op& inner : region.ops) gather(inner, on_tiles, pending);
    }
  }

  // What one turn may leave to the next. A loop that starts copies ahead of time begins each turn with a barrier.
  [[nodiscard]] Pending left_by_turn(const Op& loop) const {
    const auto is_started_here = [&](const Op& op) {
      return staged_by(*kernel_, op) != nullptr && !staged_by(*kernel_, op)->has_producer;
    };
    Pending pending;
    if (std::ranges::any_of(loop.regions[0].ops, is_started_here)) return pending;
    for (const ir::Region& region : loop.regions) {
      for (auto op = region.ops.rbegin(); op != region.ops.rend() && op->code != OpCode::barrier; ++op)
        gather(*op, false, pending);
    }
    return pending;
  }

  Pending place(const ir::Region& region, Pending pending) {
    for (const Op& op : region.ops) {
      if (staged_by(*kernel_, op) != nullptr) continue;
      Pending accesses;
      gather(op, false, accesses);
      const bool is_needed = conflict(pending, accesses);
      if (is_needed) insertions_.before(op, [&] { insertions_.builder.emit({OpCode::barrier}); });
      if (is_needed || op.code == OpCode::barrier) pending.clear();
      if (is_on_tiles(op.code) || std::ranges::none_of(op.regions, has_tiles)) {
        add(pending, accesses);
        continue;
      }
      const Pending start = op.code == OpCode::if_else ? Pending{} : left_by_turn(op);
      for (const ir::Region& inner : op.regions)
        add(pending, place(inner, op.code == OpCode::while_loop ? accesses : start));
    }
    return pending;
  }

  ir::Kernel* kernel_;
  Uses uses_;
  Insertions insertions_;
};

}  // namespace

void place_barriers(ir::Kernel& kernel, const Target& target) {
  if (target.family != Family::cpu) Placer(kernel).run();
}

}  // namespace bitlathe::passes
