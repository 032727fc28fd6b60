#include <algorithm>

#include "base/support/text.hpp"
#include "compiler/passes/passes.hpp"
#include "compiler/passes/uses.hpp"

namespace bitlathe::passes {
namespace {

using ir::Op;
using ir::OpCode;
using ir::Value;

bool is_only_laid_out(const Uses& uses, Value tile) {
  const auto takes_one = [](const Op* user) { return user->code >= OpCode::load && user->code <= OpCode::atomic; };
  return std::ranges::all_of(uses.users(tile), [&](const Op* user) {
    return is_on_tiles(user->code) ||
           (user->code == OpCode::element && std::ranges::all_of(uses.users(*user->result), takes_one));
  });
}

void check_extents(const ir::Kernel& kernel, const Op& loop) {
  const ir::Region& body = loop.regions[0];
  for (const Op& op : body.ops) {
    for (std::size_t axis = 1; op.code == OpCode::element && axis < op.operands.size(); ++axis) {
      const std::size_t loop_axis = std::ranges::find(body.arguments, op.operands[axis]) - body.arguments.begin();
      const Shape& shape = kernel.tile(op.operands[0]).shape;
      if (loop_axis == body.arguments.size() || kernel.tiles[loop.number].shape[loop_axis] <= shape[axis - 1]) continue;
      throw compile_error(op.where, text("T.parallel runs over {}, which reaches outside this tile of shape {}",
                                         bracketed(kernel.tiles[loop.number].shape), bracketed(shape)));
    }
  }
}

// What a thread keeps for itself may hold any index.
void check_stores(const ir::Kernel& kernel, const Op& loop) {
  const ir::Region& body = loop.regions[0];
  for (std::size_t axis = 0; axis < body.arguments.size(); ++axis) {
    if (kernel.tiles[loop.number].shape[axis] == 1) continue;
    std::set<Value> follows{body.arguments[axis]};
    for (const Op& op : body.ops) {
      const bool is_own = op.code == OpCode::allocate || op.code == OpCode::atomic ||
                          (!op.operands.empty() && kernel.type(op.operands[0]).space == ir::Space::local);
      if (op.result && (is_own || std::ranges::any_of(op.operands, [&](Value used) { return follows.contains(used); })))
        follows.insert(*op.result);
      if (op.code != OpCode::store || is_own || follows.contains(op.operands[0])) continue;
      throw compile_error(op.where, text("all along axis {} of T.parallel this writes one element, in no order; use a "
                                         "reduction such as T.sum, or T.atomic_add",
                                         axis));
    }
  }
}

}  // namespace

void check_tiles(ir::Kernel& kernel, const Target& /*target*/) {
  const Uses uses(kernel);
  walk(kernel.body, [&](const Op& op) {
    if (op.code == OpCode::parallel) {
      check_extents(kernel, op);
      check_stores(kernel, op);
    }
    if (!op.result || !kernel.is_tile(*op.result) || is_only_laid_out(uses, *op.result)) return;
    if (kernel.type(*op.result).space == ir::Space::fragment)
      throw compile_error(op.where,
                          "this tile is in registers, so it has no addresses; index it one element at a time");
    kernel.tile(*op.result).plain = true;
  });
}

}  // namespace bitlathe::passes
