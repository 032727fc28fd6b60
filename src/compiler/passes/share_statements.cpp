#include <algorithm>
#include <utility>

#include "compiler/passes/insertions.hpp"
#include "compiler/passes/passes.hpp"
#include "compiler/passes/uses.hpp"

namespace bitlathe::passes {
namespace {

using ir::Op;
using ir::OpCode;
using ir::Value;

// Finds the values, and the threads' own arrays, that may differ within a block.
class Divergence {
 public:
  explicit Divergence(const ir::Kernel& kernel) : kernel_(&kernel), uses_(kernel) {
    for (std::size_t before = -1; std::exchange(before, varying_.size()) != varying_.size();) visit(kernel.body, false);
  }

  // Whether threads differ in reaching the operation, or in what they give it.
  [[nodiscard]] bool holds(const Op& op) const { return diverging_.contains(&op); }

 private:
  [[nodiscard]] bool any_varies(const std::vector<Value>& values) const {
    return std::ranges::any_of(values, [&](Value value) { return varying_.contains(value); });
  }

  void visit(const ir::Region& region, bool diverged) {
    for (const Op& op : region.ops) {
      const bool varies = any_varies(op.operands) || op.code == OpCode::thread_index ||
                          (op.code == OpCode::while_loop && any_varies(op.regions[0].yields)) ||
                          (op.code == OpCode::call && !kernel_->is_pure(op));
      if (varies || diverged) {
        diverging_.insert(&op);
        if (op.result) varying_.insert(*op.result);
        for (const Touch& touch : uses_.touches(op)) {
          if (touch.writes && kernel_->type(touch.memory).space == ir::Space::local) varying_.insert(touch.memory);
        }
      }
      for (const ir::Region& inner : op.regions) visit(inner, varies || diverged || is_on_tiles(op.code));
    }
  }

  const ir::Kernel* kernel_;
  Uses uses_;
  std::set<Value> varying_;
  std::set<const Op*> diverging_;
};

// Makes the operation a loop over one element. Its result reaches the other threads through shared memory.
void run_once(Op& op, Insertions& insertions) {
  ir::Builder& builder = insertions.builder;
  Op loop{.code = OpCode::parallel, .number = builder.domain({}), .regions = {{}}, .where = op.where};
  Op moved = std::exchange(op, std::move(loop));
  const std::optional<Value> result = moved.result;
  if (!result) return op.regions[0].ops.push_back(std::move(moved));
  Value cell;
  insertions.before(op, [&] { cell = builder.allocate(builder.type(*result).in(ir::Space::shared), 1); });
  builder.extend(op.regions[0], [&] { builder.store(cell, builder.emit(std::move(moved), builder.type(*result))); });
  insertions.after(op, [&] { builder.emit({OpCode::load, {cell}, result}); });
}

}  // namespace

void share_statements(ir::Kernel& kernel, const Target& target) {
  if (target.family == Family::cpu) return;
  const Divergence divergence(kernel);
  std::vector<Op*> shared;
  walk(kernel.body, [&](Op& op) {
    if (!divergence.holds(op) && must_run_once(kernel, op)) shared.push_back(&op);
    if (!divergence.holds(op) || !is_on_tiles(op.code)) return;
    throw compile_error(op.where,
                        "all of a block's threads work on a tile together, but this depends on which thread it is");
  });
  Insertions insertions(kernel);
  for (Op* op : shared) run_once(*op, insertions);
  insertions.apply();
}

}  // namespace bitlathe::passes
