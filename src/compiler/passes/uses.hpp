// What the passes over tiles need to know of a kernel's body. It holds until an operation is added or removed.
#pragma once

#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "compiler/ir/ir.hpp"

namespace bitlathe::passes {

struct Touch {
  ir::Value memory;  // a parameter's pointer, or an allocation
  bool writes = false;
};

class Uses {
 public:
  explicit Uses(const ir::Kernel& kernel);

  // Of a region's argument, the operation that has the region. Null for a constant or a parameter.
  [[nodiscard]] const ir::Op* definition(ir::Value value) const { return definitions_[value.id]; }
  [[nodiscard]] const std::vector<const ir::Op*>& users(ir::Value value) const { return users_[value.id]; }
  [[nodiscard]] const ir::Op* parent(const ir::Op& op) const { return parents_.at(&op); }

  // The operation directly in `outer` (or in the body, for null) that is `op` or holds it. Null if there is none.
  [[nodiscard]] const ir::Op* child_of(const ir::Op* outer, const ir::Op& op) const;

  [[nodiscard]] ir::Value memory_of(ir::Value pointer) const;
  [[nodiscard]] std::optional<int> parameter_of(ir::Value pointer) const;
  [[nodiscard]] bool is_read_only(ir::Value pointer) const;  // global memory that the kernel never writes

  // By the operation itself, not by those inside it.
  [[nodiscard]] std::vector<Touch> touches(const ir::Op& op) const;

  // What a copy's window is computed from, inside `loop` or, for null, in the whole body. Nothing if that cannot be
  // done ahead of time, or by another thread.
  [[nodiscard]] std::optional<std::set<const ir::Op*>> slice(const ir::Op& copy, const ir::Op* loop) const;

 private:
  void note(const ir::Region& region, const ir::Op* owner);

  const ir::Kernel* kernel_;
  std::vector<const ir::Op*> definitions_;
  std::vector<std::vector<const ir::Op*>> users_;
  std::unordered_map<const ir::Op*, const ir::Op*> parents_;
  std::set<ir::Value> written_;
};

// Whether the test holds for an operation of the region, at any depth.
template <typename Test>
bool has(const ir::Region& region, const Test& test) {
  bool found = false;
  walk(region, [&](const ir::Op& op) { found = found || test(op); });
  return found;
}

inline bool has_tiles(const ir::Region& region) {
  return has(region, [](const ir::Op& op) { return is_on_tiles(op.code); });
}

bool waits_for_predecessor(const ir::Kernel& kernel, const ir::Op& op);
bool has_wgmma(const ir::Kernel& kernel);

// What ptxas will let one instruction of a thread have, if a producer warpgroup joins the block.
int registers_at_hand(const ir::Kernel& kernel);

// Whether doing it twice would show: it writes memory that other threads see, or prints.
bool must_run_once(const ir::Kernel& kernel, const ir::Op& op);

// The tile that the operation fills ahead of time, if it is such a copy.
const ir::Tile* staged_by(const ir::Kernel& kernel, const ir::Op& op);

}  // namespace bitlathe::passes
